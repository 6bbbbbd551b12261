"""A capture from its trigger to its result, with a fake clock, fake agents and a real store."""

import asyncio
import errno
import json
import os

import msgspec
import psutil
import pytest

from profd.agent._shared import reasons
from profd.daemon._agents.registry import Registry
from profd.daemon._bus import Bus
from profd.daemon._captures.lifecycle import Lifecycle
from profd.daemon._store.checker import Checked
from profd.daemon._store.store import Store
from profd.model import Busy, NoAgent, Options, ProfdError, State, Unreachable, jobs
from profd.model.readback import CheckedTarget
from tests.daemon.fake_host import START_TIME, from_agent

TIMEOUT_S = 60


class FakeChecker:
    """Finds `found` in every target's files, or raises it."""

    def __init__(self):
        self.found = CheckedTarget(events=10, steps=2)

    def prestart(self):
        pass

    async def check(self, folder):
        if isinstance(self.found, BaseException):
            raise self.found
        count = len(json.loads((folder / "manifest.json").read_text())["capture"]["targets"])
        return Checked((self.found,) * count, msgspec.Raw(b"{}"))


class Daemon:
    """Drives a `Lifecycle` as the registry and the RPCs do."""

    def __init__(self, host, root):
        self.host, self.root, self.checker, self.id = host, root, FakeChecker(), ""
        self._start()

    def _start(self):
        self.bus, self.store = Bus(), Store(self.root, 1 << 30)
        self.registry = Registry(self.bus)
        self.lifecycle = Lifecycle(
            self.registry, self.store, self.bus, self.checker, self.host.clock
        )

    def restart(self):
        self.host.cancel_tasks()
        self.store.unlock(self.id)
        self._start()
        self.host.run(self.lifecycle.resume())

    def join(self, pid=1, known=(), ancestors=(), **status):
        agent = self.registry.agents[pid] = self.host.agent(pid, **status)
        agent.known_captures, agent.ancestors = set(known), list(ancestors)
        self.host.call(self.lifecycle.on_join, agent)
        return agent

    def leave(self, agent):
        del self.registry.agents[agent.pid]
        self.host.call(self.lifecycle.on_leave, agent)

    def trigger(self, *agents, start_step=None, **options):
        targets = tuple(jobs.target_of(agent.process, start_step) for agent in agents)
        plan = jobs.Plan(options=Options(timeout_s=TIMEOUT_S, **options), targets=targets)
        self.id = self.host.run(self.lifecycle.trigger(plan, "local")).id

    def stop(self, discard=False):
        self.host.call(self.lifecycle.stop, self.lifecycle.runs[self.id], discard)

    def hear(self, agent, files=(), **body):
        self.host.call(self.lifecycle.on_message, agent, from_agent(**body), list(files))

    def progress(self, agent, state, **fields):
        self.hear(agent, progress={"capture_id": self.id, "state": f"STATE_{state}", **fields})

    def deliver(self, agent, state="COMPLETE", kinds=("spans",), **fields):
        kinds = list(kinds) if state in ("COMPLETE", "PARTIAL") else []
        target = {"state": f"STATE_{state}", "steps": 2, "first_step": 6, **fields}
        result = {"capture_id": self.id, "target": target, "artifacts": kinds}
        self.hear(agent, [os.open(__file__, os.O_RDONLY) for _ in kinds], result=result)

    @property
    def capture(self):
        run = self.lifecycle.runs.get(self.id)
        return run.snapshot() if run else self.store.load(self.id)

    @property
    def outcomes(self):
        return [(target.state, target.reason_code) for target in self.capture.targets]


@pytest.fixture
def daemon(fake_host, tmp_path):
    made = Daemon(fake_host, tmp_path)
    yield made
    made.store.unlock(made.id)


@pytest.fixture
def agent(daemon):
    """The only target of a capture that is recording."""
    joined = daemon.join()
    daemon.trigger(joined)
    daemon.progress(joined, "RECORDING")
    return joined


def test_a_capture_is_stored_before_its_agent_may_drop_the_trace(daemon, agent):
    on_disk = []
    agent.connection.send = lambda **body: on_disk.append((*body, daemon.store.load(daemon.id)))
    daemon.deliver(agent)
    [(message, capture)] = on_disk
    [target] = capture.targets
    assert (message, capture.state, daemon.lifecycle.runs) == ("stored", State.COMPLETE, {})
    assert (target.events, target.reason, target.reason_code) == (10, "", "")
    assert (daemon.store.folder(daemon.id) / target.artifacts[0].file).exists()


def test_a_capture_has_the_state_of_its_slowest_target(daemon):
    fast, slow = daemon.join(1), daemon.join(2)
    daemon.trigger(fast, slow)
    daemon.deliver(fast)
    assert daemon.capture.state is State.WAITING
    daemon.progress(slow, "RECORDING")
    assert daemon.capture.state is State.RECORDING
    daemon.deliver(slow, "FAILED", reason="No.", reason_code=reasons.NO_STEPS)
    assert daemon.outcomes == [(State.COMPLETE, ""), (State.FAILED, reasons.NO_STEPS)]
    assert list(daemon.bus.counts.elements()) == [
        f"capture.{state}" for state in ("waiting", "recording", "storing", "partial")
    ]


def test_a_watcher_sees_each_state_and_ends_with_the_final_one(daemon, agent, fake_host):
    async def watch():
        return [capture.state async for capture in daemon.lifecycle.runs[daemon.id].watch()]

    watching = fake_host.loop.create_task(watch())
    fake_host.advance(1)
    daemon.progress(agent, "FINISHING")
    fake_host.advance(1)
    daemon.deliver(agent)
    assert fake_host.run(watching) == [State.RECORDING, State.FINISHING, State.COMPLETE]


@pytest.mark.parametrize(
    ("armed", "error", "suggests_stop"),
    [
        ({"busy": "any words", "reason_code": reasons.CAPTURE_RUNNING}, Busy, True),
        ({"busy": "capture tools are on", "reason_code": reasons.USER_PROFILER}, Busy, False),
        ({"refusal": "no torch", "reason_code": reasons.UNSUPPORTED}, NoAgent, False),
        ({"reason_code": "a_later_code"}, NoAgent, False),
    ],
)
def test_a_refusal_is_read_by_its_code_and_leaves_nothing(daemon, armed, error, suggests_stop):
    refusing = daemon.join()
    refusing.connection.answers["arm"] = {"armed": armed}
    with pytest.raises(error) as raised:
        daemon.trigger(refusing)
    assert ("profctl stop" in str(raised.value)) is suggests_stop
    assert (daemon.lifecycle.runs, os.listdir(daemon.root)) == ({}, [])


def test_ranks_that_cannot_be_armed_each_get_a_code_and_the_rest_record(daemon):
    ready, busy, gone, silent = agents = [daemon.join(pid) for pid in (1, 2, 3, 4)]
    busy.connection.answers["arm"] = {"armed": {"busy": "b", "reason_code": reasons.USER_PROFILER}}
    daemon.leave(gone)
    silent.connection.answering.clear()
    daemon.trigger(*agents)
    assert daemon.outcomes == [
        (State.WAITING, ""),
        (State.FAILED, reasons.USER_PROFILER),
        (State.FAILED, reasons.MISSING),
        (State.WAITING, reasons.NOT_ANSWERING),
    ]
    daemon.progress(silent, "RECORDING")
    assert daemon.outcomes[3] == (State.RECORDING, "")
    assert ready.connection.received("arm")[0]["first_step_timeout_s"] == TIMEOUT_S


def test_a_stall_is_shown_while_it_lasts(daemon, agent):
    daemon.progress(agent, "RECORDING", stalled_in="save (train.py:9)")
    assert daemon.outcomes == [(State.RECORDING, reasons.STALLED)]
    assert "save (train.py:9)" in daemon.capture.targets[0].reason
    daemon.progress(agent, "RECORDING")
    assert (daemon.outcomes, daemon.capture.targets[0].reason) == ([(State.RECORDING, "")], "")


@pytest.mark.parametrize(
    ("found", "reported", "state", "code"),
    [
        ({}, {"reason": "r", "reason_code": "a_later_code"}, State.PARTIAL, "a_later_code"),
        ({}, {"reason_code": reasons.TIMEOUT}, State.PARTIAL, reasons.TIMEOUT),
        ({}, {"reason": "r", "reason_code": "x" * 999}, State.PARTIAL, reasons.UNKNOWN),
        ({}, {"first_step": 7}, State.PARTIAL, reasons.LATE_START),
        ({}, {"first_step": 7, "reason_code": reasons.STOPPED}, State.PARTIAL, reasons.STOPPED),
        ({"steps": 1}, {}, State.PARTIAL, reasons.TRACE_INCOMPLETE),
        ({"cut_short": True}, {}, State.PARTIAL, reasons.TRACE_INCOMPLETE),
        ({"events": 0}, {"reason_code": reasons.TIMEOUT}, State.FAILED, reasons.NO_EVENTS),
        ({"problem": "rot"}, {}, State.FAILED, reasons.UNREADABLE),
        ({}, {"state": "FAILED"}, State.FAILED, reasons.UNKNOWN),
    ],
)
def test_the_files_and_the_agents_code_decide_the_result(daemon, found, reported, state, code):
    daemon.checker.found = msgspec.structs.replace(daemon.checker.found, **found)
    daemon.trigger(agent := daemon.join(), start_step=6)
    daemon.deliver(agent, **reported)
    assert daemon.outcomes == [(state, code)]


def test_a_reader_that_fails_makes_the_trace_unreadable(daemon, agent):
    daemon.checker.found = ProfdError("its reader ended")
    daemon.deliver(agent)
    assert daemon.outcomes == [(State.FAILED, reasons.UNREADABLE)]


def test_an_agent_keeps_a_trace_that_could_not_be_stored(daemon, agent):
    def disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    daemon.store.add = disk_full
    daemon.deliver(agent)
    assert daemon.outcomes == [(State.FAILED, reasons.STORE_FAILED)]
    assert agent.connection.received("stored") == []


def test_a_silent_agent_times_out_and_its_late_trace_is_still_stored(daemon, agent, fake_host):
    fake_host.advance(TIMEOUT_S + 1.9)
    assert daemon.outcomes == [(State.RECORDING, "")]
    fake_host.advance(0.2)
    assert daemon.outcomes == [(State.FAILED, reasons.TIMEOUT)]
    assert agent.connection.received("stop") == [{"capture_id": daemon.id}]
    daemon.deliver(agent)
    assert (daemon.capture.state, daemon.outcomes) == (State.COMPLETE, [(State.COMPLETE, "")])


def break_store(daemon, method):
    """Make a method of the store fail. Returns a function that mends it."""

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    setattr(daemon.store, method, fail)
    return lambda: delattr(daemon.store, method)


def test_a_late_trace_outlasts_a_passing_error_in_the_store(daemon, agent, fake_host):
    fake_host.advance(TIMEOUT_S + 3)
    mend = break_store(daemon, "lock")
    daemon.deliver(agent)
    fake_host.advance(3)
    assert agent.connection.received("stored") == []
    mend()
    fake_host.advance(10)
    assert daemon.outcomes == [(State.COMPLETE, "")] and agent.connection.received("stored")


@pytest.mark.parametrize("obstacle", ["error", "lock", "damage"])
def test_an_agent_keeps_a_late_trace_that_cannot_be_stored(daemon, agent, fake_host, obstacle):
    fake_host.advance(TIMEOUT_S + 3)
    if obstacle == "error":
        break_store(daemon, "lock")
    elif obstacle == "lock":
        daemon.store.lock(daemon.id)
    else:
        (daemon.store.folder(daemon.id) / "manifest.json").write_text("{")
    before = psutil.Process().num_fds()
    daemon.deliver(agent)
    fake_host.advance(1000)
    assert agent.connection.received("stored") == []
    assert psutil.Process().num_fds() <= before


def test_a_trace_that_is_sent_again_is_not_stored_until_its_manifest_is(daemon, agent):
    mend = break_store(daemon, "prune")
    daemon.deliver(agent)
    daemon.deliver(agent)
    assert agent.connection.received("stored") == []
    mend()
    daemon.deliver(agent)
    assert daemon.store.load(daemon.id).state is State.COMPLETE
    assert agent.connection.received("stored")


def test_a_trace_is_stored_even_if_its_capture_could_not_be_resumed(daemon, agent, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Store, "lock", lambda *_: False)
        daemon.restart()
    daemon.deliver(again := daemon.join(known=[daemon.id]))
    assert daemon.outcomes == [(State.COMPLETE, "")] and again.connection.received("stored")


def test_an_agent_may_drop_a_trace_that_is_stored_already_or_was_removed(daemon, agent):
    daemon.deliver(agent)
    daemon.deliver(agent)
    daemon.store.remove(daemon.id)
    daemon.deliver(agent)
    assert len(agent.connection.received("stored")) == 3
    assert daemon.bus.counts["capture.complete"] == 1


def test_an_artifact_with_a_malformed_kind_costs_nothing(daemon, agent):
    daemon.deliver(agent, kinds=["../Odd", "spans"])
    assert [artifact.kind for artifact in daemon.capture.artifacts] == ["malformed", "spans"]
    assert daemon.capture.state is State.COMPLETE


@pytest.mark.parametrize("seconds", [0.5, 1.5], ids=["writing the manifest", "arming"])
def test_a_capture_whose_caller_goes_while_it_starts_is_cancelled(daemon, fake_host, seconds):
    agent, fake_host.thread_s = daemon.join(), 1
    agent.connection.answering.clear()
    targets = (jobs.target_of(agent.process, None),)
    plan = jobs.Plan(options=Options(until_stopped=True), targets=targets)
    trigger = fake_host.loop.create_task(daemon.lifecycle.trigger(plan, "local"))
    fake_host.advance(seconds)
    trigger.cancel()
    fake_host.advance(20)
    [capture] = daemon.store.captures()
    assert (capture.state, trigger.cancelled()) == (State.CANCELLED, True)
    assert agent.connection.received("stop")[0]["discard"]
    daemon.store.remove(capture.id)


def test_an_agent_that_reports_progress_is_awaited_past_the_deadline(daemon, agent, fake_host):
    for _ in range(TIMEOUT_S + 20):
        daemon.progress(agent, "FINISHING")
        fake_host.advance(1)
    assert daemon.outcomes == [(State.FINISHING, "")]
    fake_host.advance(5)
    assert daemon.outcomes == [(State.FAILED, reasons.TIMEOUT)]


def test_a_rank_that_never_begins_does_not_hold_up_the_others_result(daemon, fake_host):
    done, silent = daemon.join(1), daemon.join(2)
    daemon.trigger(done, silent)
    daemon.deliver(done)
    fake_host.advance(5)
    assert daemon.capture.state is State.WAITING
    fake_host.advance(2)
    assert daemon.outcomes == [(State.COMPLETE, ""), (State.FAILED, reasons.NOT_ANSWERING)]


def test_cancelling_does_not_wait_for_a_hung_job_and_keeps_no_files(daemon, fake_host):
    done, hung = daemon.join(1), daemon.join(2)
    daemon.trigger(done, hung)
    daemon.deliver(done)
    daemon.stop(discard=True)
    with pytest.raises(Busy, match="already being cancelled"):
        daemon.stop()
    fake_host.advance(2.1)
    assert daemon.outcomes == [(State.CANCELLED, "")] * 2
    assert daemon.capture.state is State.CANCELLED
    assert not list(daemon.store.folder(daemon.id).glob("*.zst"))
    assert hung.connection.received("stop")[0]["discard"]


def test_cancelling_one_hung_process_does_not_wait_for_the_deadline(daemon, agent, fake_host):
    daemon.stop(discard=True)
    fake_host.advance(2.1)
    assert daemon.capture.state is State.CANCELLED


def test_a_process_that_exits_fails_at_once(daemon, agent, fake_host):
    daemon.leave(agent)
    fake_host.kill(agent.pid)
    assert daemon.outcomes == [(State.FAILED, reasons.PROCESS_EXITED)]
    assert "ended while recording" in daemon.capture.targets[0].reason


def test_an_agent_has_three_seconds_to_reconnect(daemon, agent, fake_host):
    daemon.leave(agent)
    fake_host.advance(2.9)
    again = daemon.join(known=[daemon.id])
    fake_host.advance(10)
    assert daemon.outcomes == [(State.RECORDING, "")]
    daemon.leave(again)
    fake_host.advance(3.1)
    assert daemon.outcomes == [(State.FAILED, reasons.NOT_ANSWERING)]


def test_a_stop_reaches_an_agent_that_was_disconnected_at_the_time(daemon, agent):
    daemon.leave(agent)
    daemon.stop()
    again = daemon.join(known=[daemon.id])
    assert again.connection.received("stop") == [{"capture_id": daemon.id, "discard": False}]


def test_a_later_process_with_the_same_pid_cannot_deliver(daemon, agent, fake_host):
    daemon.leave(agent)
    other = daemon.join(known=[daemon.id], start_time=START_TIME + 1)
    daemon.deliver(other)
    fake_host.advance(3.1)
    assert daemon.outcomes == [(State.FAILED, reasons.PROCESS_EXITED)]


def test_a_restarted_daemon_keeps_the_original_deadline(daemon, agent, fake_host):
    fake_host.advance(50)
    daemon.restart()
    daemon.join(known=[daemon.id])
    fake_host.advance(11.9)
    assert not daemon.capture.state.final
    fake_host.advance(0.2)
    assert daemon.outcomes == [(State.FAILED, reasons.TIMEOUT)]


def test_a_partial_trace_that_a_released_daemon_left_unchecked_stays_partial(daemon, agent):
    daemon.checker.found = asyncio.CancelledError()  # the daemon is killed during the check
    reason = "The window ended after 2 steps: the job exited."
    daemon.deliver(agent, "PARTIAL", reason=reason, reason_code=reasons.PROCESS_EXITED)
    manifest = daemon.store.folder(daemon.id) / "manifest.json"
    stored = json.loads(manifest.read_text())
    assert stored["capture"]["targets"][0].pop("reason_code")
    manifest.write_text(json.dumps(stored))
    daemon.checker = FakeChecker()
    daemon.restart()
    assert daemon.outcomes == [(State.PARTIAL, reasons.UNKNOWN)]
    assert daemon.capture.targets[0].reason == reason


def test_a_daemon_that_stops_ends_the_window_and_its_watchers(daemon, agent, fake_host):
    stream = daemon.lifecycle.runs[daemon.id].watch()
    fake_host.run(anext(stream))
    fake_host.run(daemon.lifecycle.close())
    assert agent.connection.received("stop") == [{"capture_id": daemon.id, "discard": False}]
    assert not daemon.store.load(daemon.id).state.final
    with pytest.raises(Unreachable):
        fake_host.run(anext(stream))


def test_only_a_targets_own_workers_add_files_and_every_file_is_closed(daemon):
    trainer, before = daemon.join(1), psutil.Process().num_fds()
    daemon.trigger(trainer, workers=True)
    worker, stranger = daemon.join(2, ancestors=[1]), daemon.join(3)
    for sender in (worker, worker, stranger):
        daemon.hear(sender, [os.open(__file__, os.O_RDONLY)], attach={"capture_id": daemon.id})
    daemon.deliver(trainer)
    assert [artifact.pid for artifact in daemon.capture.artifacts] == [1, 2]
    assert [[*body] for body in worker.connection.sent] == [["follow"], ["stop"]]
    assert psutil.Process().num_fds() <= before
