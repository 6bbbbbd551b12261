"""The samples that are always taken."""

from profd.agent._process import threads
from profd.agent._recorders.sampling.background import BackgroundSamples
from profd.agent._steps.history import History


def test_a_thread_gets_its_id_though_it_was_first_sampled_before_threading_was_loaded(monkeypatch):
    """The flight recorder keeps no sample of a thread that has no id."""
    background, listed = BackgroundSamples(History(), None), {}
    monkeypatch.setattr(threads, "listed", lambda: listed)
    assert background.thread() == (threads.main_ident(), 0)
    listed[threads.main_ident()] = (77, "MainThread")
    assert background.thread() == (threads.main_ident(), 77)
