"""Starts this process's agent, hooks it into torch, and starts another in each forked child."""

from __future__ import annotations

from typing import Any

from profd.agent import _exit_note
from profd.agent._agent import Agent
from profd.agent._process import (
    crash_stacks,
    fork_exit,
    gc_timing,
    guard,
    identity,
    import_hooks,
    step_loop,
)
from profd.agent._recorders import executorch
from profd.agent._recorders.ring import build

agent: Agent | None = None
_options: dict[str, Any] = {}


def start(directory: str | None, job: str | None, rank: int | None, inline_finish: bool) -> None:
    global agent
    given = {
        "directory": directory,
        "job": job,
        "rank": rank,
        "inline_finish": inline_finish or None,
    }
    _options.update({name: value for name, value in given.items() if value is not None})
    if agent is not None:
        agent.options_changed()
        return
    agent = Agent(_options)
    guard.on_failure = _on_failure
    _exit_note.install(lambda: _current().exit_note)
    fork_exit.install(
        after_fork=_after_fork,
        connect=lambda: _current().link.start(),
        on_exit=(
            lambda: _current().on_exit(),
            lambda: _current().shut_down(),
            lambda: _current().exit_note.await_status(),
        ),
        child_options=lambda: {name: value for name, value in _options.items() if name != "rank"},
    )
    gc_timing.keep_total()
    crash_stacks.install(build.LIBRARY)
    import_hooks.when_imported("torch", guard.shield(_hook_torch))
    import_hooks.when_imported(
        executorch.RUNTIME, guard.shield(lambda: executorch.Executions(_automatic_step))
    )
    agent.link.start()  # last, so that it does not compete with the imports for the GIL


def manual_step() -> None:
    if agent is not None:
        _follow_loop(agent)
        agent.manual_step()


def _hook_torch() -> None:
    """Runs once for the process and its forks, on the thread that imported torch."""
    from profd.agent._process import main_thread
    from profd.agent._process.pytorch import call_sites, destructors
    from profd.agent._recorders.kineto.recorder import KinetoBackend
    from profd.agent._steps import loaders
    from profd.agent._steps.optimizers import OptimizerSteps
    from profd.agent._waits import failures

    fork_exit.raising = main_thread.raising
    destructors.find()
    kineto = KinetoBackend(_options, _yield_to_user_profiler)
    OptimizerSteps(_automatic_step, _count_step_quickly)
    loaders.time_waits()
    failures.install()
    call_sites.install(lambda: _current().history.thread)
    _current().on_torch_import(kineto, is_child=identity.is_spawned())


def _after_fork() -> None:
    global agent
    parent, child = _current(), Agent(_options)
    _options.pop("rank", None)
    try:
        child.inherit(parent)
    except Exception as error:
        if guard.raised_by_signal_handler(error):
            raise
        guard.fail(error)
    agent = child


def _automatic_step(source: str) -> None:
    if agent is not None:
        _follow_loop(agent)
        agent.automatic_step(source)


def _follow_loop(stepping: Agent) -> None:
    if step_loop.is_due(stepping.history.count):
        step_loop.find()


@guard.uncompiled
def _count_step_quickly() -> bool:
    """The fast path for an optimizer's step while no capture is on. Returns whether it applied.

    It runs without `guard.shield`, so it must not be able to raise.
    """
    if agent is None or agent.captures is None or agent.captures.current is not None:
        return False
    is_wanted = agent.wants_step or step_loop.is_due(agent.history.count)
    if agent.history.source == "optimizer" and not is_wanted:
        agent.history.advance()
        return True
    return agent.history.source == "manual"


def _yield_to_user_profiler() -> bool:
    captures = None if agent is None else agent.captures
    return captures is not None and captures.yield_to_user_profiler()


def _on_failure() -> None:
    if agent is not None and agent.captures is not None:
        agent.captures.on_failure()


def _current() -> Agent:
    assert agent is not None
    return agent
