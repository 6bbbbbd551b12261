"""Runs parts of the daemon on a fake clock, with fake processes and fake connections.

Nothing here sleeps or starts a process. When the event loop has no work, its clock jumps to the
next timer, and work that the daemon would give to a thread runs at once, or after `thread_s`.
"""

import asyncio
import selectors
from collections import defaultdict
from functools import partial

from profd import host
from profd.daemon._agents import exits
from profd.daemon._agents.registry import Agent
from profd.v1.agent_pb2 import AgentMessage
from profd.v1.capture_pb2 import Process

START_TIME = 12.5
_INSTANT_S = 2**-20


class FakeClock:
    def __init__(self):
        self.elapsed = 0.0
        self.wall_offset = 1_000_000.0

    def time(self):
        return self.wall_offset + self.elapsed

    def monotonic(self):
        return self.elapsed


class _JumpingSelector(selectors.DefaultSelector):
    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and no timer is set"
        self._clock.elapsed += timeout
        return super().select(0)


class _FakeTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock, host):
        super().__init__(_JumpingSelector(clock))
        self._host = host
        self.time = clock.monotonic

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()

        def work():  # like a thread, it runs even if its caller has been cancelled
            try:
                settle = partial(future.set_result, function(*arguments))
            except Exception as error:
                settle = partial(future.set_exception, error)
            if not future.cancelled():
                settle()

        if self._host.thread_s:
            self.call_later(self._host.thread_s, work)
        else:
            work()
        return future


def from_agent(**body):
    return AgentMessage(**body)


class FakeConnection:
    """Records what the daemon sends, and answers each kind of request from `answers`."""

    def __init__(self):
        self.open = True
        self.sent = []
        self.answers = {"arm": {"armed": {}}, "get_status": {"status": {}}}
        self.answers.update(survey={}, get_run_log={})
        self.answering = asyncio.Event()
        self.answering.set()

    def send(self, **body):
        self.sent.append(body)

    async def ask(self, timeout, **body):
        self.send(**body)
        try:
            await asyncio.wait_for(self.answering.wait(), timeout)
        except asyncio.TimeoutError:
            return None
        [(kind, request)] = body.items()
        answer = self.answers[kind]
        return from_agent(**(answer(request) if callable(answer) else answer))

    def received(self, kind):
        return [body[kind] for body in self.sent if kind in body]


class FakeHost:
    """The clock, the event loop and the table of processes."""

    def __init__(self, monkeypatch):
        self.clock = FakeClock()
        self.loop = _FakeTimeLoop(self.clock, self)
        self.thread_s = 0
        self.alive, self.stopped = {}, set()
        self._exit_watches = defaultdict(list)
        monkeypatch.setattr(host, "is_alive", lambda pid, started: self.alive.get(pid) == started)
        monkeypatch.setattr(host, "is_stopped", self.stopped.__contains__)
        monkeypatch.setattr(host, "ancestors", lambda pid: [])
        monkeypatch.setattr(host, "environment", lambda pid: {})
        monkeypatch.setattr(host, "proc_file", lambda pid, file: "")
        monkeypatch.setattr(exits, "on_exit", self._on_exit)

    def agent(self, pid, start_time=START_TIME, **status):
        self.alive[pid] = start_time
        agent = Agent(pid, start_time)
        agent.connection = FakeConnection()
        agent.update(Process(**{"role": "ROLE_TRAINER", "step": 5, "step_ms": 100, **status}))
        return agent

    def kill(self, pid):
        del self.alive[pid]
        for callback in self._exit_watches.pop(pid, ()):
            self.call(callback)

    def run(self, work):
        """Run a coroutine to its end, and then all the work that it has made ready."""
        try:
            return self.loop.run_until_complete(work)
        finally:
            self.advance(_INSTANT_S)

    def call(self, function, *arguments, **keywords):
        """Call a function on the event loop."""

        async def work():
            return function(*arguments, **keywords)

        return self.run(work())

    def advance(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def cancel_tasks(self):
        """End every task at once, as killing the daemon does."""
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.advance(_INSTANT_S)

    def close(self):
        self.cancel_tasks()
        self.loop.close()

    def _on_exit(self, pid, callback):
        watches = self._exit_watches[pid]
        watches.append(callback)
        return lambda: watches.remove(callback)
