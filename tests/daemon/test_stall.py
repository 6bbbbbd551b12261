"""When the daemon reads a rank that has come to a halt."""

from types import SimpleNamespace

from profd.daemon._deaths import stall


def test_a_halted_rank_is_read_ever_more_rarely_until_it_moves(monkeypatch):
    """A rank whose steps take 2 s counts as stalled only after 6 s, and is not read before."""
    clock = SimpleNamespace(monotonic=lambda: second)
    ring = SimpleNamespace(last_step=lambda: int(second >= 30), next_chunk=lambda _: 1)
    agent = SimpleNamespace(ring=ring, uses_device=True, process=SimpleNamespace(world_size=2))
    monkeypatch.setattr(stall, "time", clock)
    halt, due = stall.Stall(), []
    for second in range(35):
        due += [second] * halt.is_due(agent)
    assert due == [3, 6, 12, 24, 33]
