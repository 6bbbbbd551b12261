"""Ranks with no torch, light enough to run by the thousand: `simulated.py JOB FIRST COUNT WORLD`.

Each is a process that speaks the agent's protocol to the daemon in PROFD_DIR. Its step counter is
a function of the machine's monotonic clock, so all ranks on all daemons are in lockstep. It records
one span a step. They end when stdin does.
"""

import json
import os
import select
import socket
import sys
import tempfile
import time

STEP_S = float(os.environ.get("STEP_S", "0.05"))
LATE_BY = int(os.environ.get("LATE_BY", "0"))
"""Steps by which it misses the agreed start."""
SKEW_NS = time.time_ns() - time.monotonic_ns()


class Rank:
    def __init__(self, job, rank, world):
        self.identity = {"job": job, "rank": rank, "world_size": world, "command": "simulated"}
        self.identity["recorder_reason"] = "it is simulated"
        self.capture, self.first, self.end, self.recording = "", 0, 0, False
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(os.path.join(os.environ["PROFD_DIR"], "agent.sock"))
        self.send(hello={"protocol": 1, "process": self.status()})

    def send(self, files=(), **message):
        line = json.dumps(message).encode() + b"\n"
        self.socket.sendall(line[socket.send_fds(self.socket, [line], files) :])

    def status(self):
        step, since = divmod(time.monotonic(), STEP_S)
        counter = {"step": int(step), "step_ms": STEP_S * 1e3, "since_step_s": since}
        return {**self.identity, **counter, "role": "ROLE_TRAINER", "torch_version": "2.13.0"}

    def run(self):
        unread = b""
        while True:
            due = (self.end if self.recording else self.first) * STEP_S - time.monotonic()
            wait = min(max(due, 0), 1) if self.capture else None
            ready = select.select([0, self.socket], [], [], wait)[0]
            if 0 in ready or (ready and not (data := self.socket.recv(1 << 16))):
                return
            if ready:
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    self.obey(json.loads(line))
            else:
                self.advance()

    def obey(self, message):
        answer, step = {}, self.status()["step"]
        if "get_status" in message:
            answer = {"status": self.status()}
        elif "arm" in message and self.capture:
            busy = f"capture {self.capture} is running"
            answer = {"armed": {"busy": busy, "reason_code": "capture_running"}}
        elif "arm" in message:
            options, self.capture = message["arm"]["options"], message["arm"]["capture_id"]
            self.first = max(int(options.get("start_step", 0)) + LATE_BY, step + 1)
            self.end = self.first + options.get("active_iters", 10**6)
            answer = {"armed": {}}
        elif message.get("stop", {}).get("discard"):
            self.send(result={"capture_id": self.capture, "target": {"state": "STATE_CANCELLED"}})
            self.capture, self.recording = "", False
        elif "stop" in message:
            self.end = max(self.first, step) + 1
        if "request_id" in message:
            self.send(request_id=message["request_id"], **answer)

    def advance(self):
        step = self.status()["step"]
        self.recording = step >= self.first
        if step < self.end:
            state = "STATE_RECORDING" if self.recording else "STATE_WAITING"
            self.send(progress={"capture_id": self.capture, "state": state})
            return
        steps = range(self.first, self.end)
        target = {"first_step": steps[0], "last_step": steps[-1], "steps": len(steps)}
        target.update(state="STATE_COMPLETE", step_source="manual")
        with tempfile.TemporaryFile("w") as file:
            file.writelines(json.dumps(line) + "\n" for line in spans(steps))
            file.flush()
            result = {"capture_id": self.capture, "target": target, "artifacts": ["spans"]}
            self.send([file.fileno()], result=result)
        self.capture, self.recording = "", False


def spans(steps):
    pid, length = os.getpid(), int(STEP_S * 1e9)
    yield {"t": "process", "pid": pid, "tid": pid, "worker": None}
    yield {"t": "name", "id": 1, "name": "work", "cat": "cpu_op"}
    for step in steps:
        start = SKEW_NS + step * length
        yield {"t": "step", "n": step, "start": start, "end": start + length}
        yield {
            "t": "span",
            "name": 1,
            "tid": pid,
            "start": start + 1000,
            "end": start + length // 2,
        }


def main(job, first, count, world):
    pids = []
    for rank in range(int(first), int(first) + int(count)):
        if not (pid := os.fork()):
            try:
                Rank(job, rank, int(world)).run()
            finally:
                os._exit(0)
        pids.append(pid)
    print("ready", json.dumps(pids), flush=True)
    for pid in pids:
        os.waitpid(pid, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
