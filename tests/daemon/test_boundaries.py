"""Other users and misbehaving peers can neither reach a user's data nor disturb the daemon."""

import asyncio
import json
import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import psutil
import pytest

from profd.daemon._bus import MAX_BACKLOG, MAX_SUBSCRIBERS, Bus
from profd.model import Busy, Denied, NotFound, ProfdError, State
from profd.v1 import daemon_pb2, daemon_pb2_grpc
from tests.support.fake_agent import FakeAgent
from tests.support.site import JOBS, eventually

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as another user needs root")
# The interpreter may be in root's home, so the user keeps one capability: reading any file.
AS_NOBODY = [
    *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


def as_nobody(site, statement):
    """Run a statement as a user with no rights at all. Returns the error that it raises."""
    code = (
        "import os, socket; os.setgroups([]); os.setgid(65534); os.setuid(65534)\n"
        f"try: {statement}\nexcept OSError as error: print(type(error).__name__)"
    )
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def arm(site, agent):
    """Trigger a capture of a fake agent, and return it once it is armed."""
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(site.trigger, os.getpid(), active_iters=1)
        agent.serve(until="arm")
        return pending.result()


@needs_root
@pytest.mark.parametrize("group", [None, str(NOBODY)])
def test_another_user_reaches_neither_the_api_nor_the_store(site, group):
    site.root.chmod(0o755)
    site.profctl("daemon", "start", env={"PROFD_AGENT_GROUP": group or ""})
    settings, connect = site.settings, "socket.socket(socket.AF_UNIX).connect({!r})".format
    assert as_nobody(site, connect(str(settings.control_socket))) == "PermissionError"
    assert as_nobody(site, f"os.listdir({str(settings.store)!r})") == "PermissionError"
    assert as_nobody(site, f"open({str(settings.log)!r})") == "PermissionError"
    assert as_nobody(site, connect(str(settings.agent_socket))) == (
        "" if group else "PermissionError"
    )


@needs_root
def test_an_unprivileged_job_is_captured_by_a_daemon_open_to_its_group(site):
    site.profctl("daemon", "start", env={"PROFD_AGENT_GROUP": str(NOBODY)})
    stranger = site.start([*AS_NOBODY, "cat"], agent=False)
    job = site.start(
        [*AS_NOBODY, sys.executable, JOBS / "basic.py", "train"], env={"USER": "nobody"}
    )
    job.expect("ready")
    assert site.counts(site.capture(job, active_iters=2))["aten::mse_loss"] == 2
    with pytest.raises(Denied, match=f"belongs to user {NOBODY}"):
        site.trigger(stranger)
    job.finish()


@needs_root
def test_a_job_in_namespaces_of_its_own_is_captured_by_its_host_pid(site):
    site.client.info()
    hide = 'mount --bind "$PROFD_DIR" /mnt && mount -t tmpfs tmpfs /tmp && PROFD_DIR=/mnt exec "$@"'
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", hide, "sh"]
    if str(JOBS).startswith("/tmp") or subprocess.run([*unshare, "true"], env=site.env).returncode:
        pytest.skip("namespaces are not available, or the checkout is in the /tmp that they hide")
    job = site.start([*unshare, sys.executable, JOBS / "basic.py", "train"])
    assert job.expect("ready") == 1
    [inner] = psutil.Process(job.pid).children()
    spans = site.spans(site.capture(inner.pid, active_iters=2))
    assert [span["pid"] for span in spans if span["name"] == "aten::mse_loss"] == [inner.pid] * 2
    job.finish()


@pytest.mark.parametrize("flaw", ["writable", pytest.param("foreign", marks=needs_root)])
def test_nobody_uses_a_socket_directory_that_someone_else_could_have_planted(site, flaw):
    directory = site.settings.directory
    directory.mkdir()
    directory.chmod(0o777 if flaw == "writable" else 0o700)
    if flaw == "foreign":
        os.chown(directory, NOBODY, NOBODY)
    with socket.socket(socket.AF_UNIX) as trap:
        trap.bind(str(site.settings.agent_socket))
        trap.listen()
        trap.setblocking(False)
        assert "cannot be used" in site.profctl("list", status=1).stderr
        daemon = [sys.executable, "-m", "profd.daemon.main"]
        assert subprocess.run(daemon, env=site.env, capture_output=True).returncode == 1
        code = "import profd.agent.auto, time; time.sleep(0.5)"
        assert "cannot be used" in site.profctl("run", "--", sys.executable, "-c", code).stderr
        with pytest.raises(BlockingIOError):
            trap.accept()


def test_an_agent_can_report_only_for_its_own_process(site):
    job = site.job("basic.train")
    capture = site.trigger(job, until=State.RECORDING, until_stopped=True, workers=True)
    with (
        FakeAgent(site.settings.agent_socket, pid=job.pid, parent=1) as liar,
        open(__file__) as file,
    ):
        target = {"pid": job.pid, "state": "STATE_COMPLETE"}
        liar.send([file.fileno()], attach={"capture_id": capture.id})
        liar.send(progress={"capture_id": capture.id, "state": "STATE_FINISHING"})
        result = {"capture_id": capture.id, "target": target, "artifacts": ["kineto"]}
        liar.send([file.fileno()], result=result)
        assert {process.pid for process in site.client.processes()} == {job.pid, os.getpid()}
        site.client.stop(capture.id)
        assert {artifact.pid for artifact in site.result(capture).artifacts} == {job.pid}
    job.finish()


def test_a_reused_pid_cannot_deliver_the_old_jobs_trace(site):
    site.client.info()
    with FakeAgent(site.settings.agent_socket) as agent:
        capture = arm(site, agent)
    site.kill_daemon()
    manifest = site.settings.store / capture.id / "manifest.json"
    stored = json.loads(manifest.read_text())
    stored["capture"]["targets"][0]["process_started"] -= 1  # an earlier process with our pid
    manifest.write_text(json.dumps(stored))
    assert "process ended" in site.result(capture, State.FAILED).targets[0].reason
    with FakeAgent(site.settings.agent_socket) as agent, open(__file__) as file:
        result = {"capture_id": capture.id, "target": {"state": "STATE_COMPLETE"}}
        agent.send([file.fileno()], result={**result, "artifacts": ["kineto"]})
        agent.serve(until="stored")
    assert site.client.capture(capture.id).artifacts == []


@pytest.mark.parametrize(
    ("kind", "content"), [("../../escape", "file"), ("kineto", "pipe"), ("spans", "file")]
)
def test_what_an_agent_delivers_cannot_escape_block_or_pass_unchecked(site, kind, content):
    site.client.info()
    reader, writer = os.pipe()
    with FakeAgent(site.settings.agent_socket) as agent, open(__file__) as file:
        capture = arm(site, agent)
        target = {"state": "STATE_COMPLETE", "pause_ms": "NaN", "notes": ["x" * 9000] * 99}
        result = {"capture_id": capture.id, "target": target, "artifacts": [kind]}
        agent.send([reader if content == "pipe" else file.fileno()], result=result)
        site.result(capture, State.FAILED)
    os.close(reader), os.close(writer)
    assert (site.settings.store / capture.id / "manifest.json").stat().st_size < 30_000
    assert site.client.capture(capture.id).state is State.FAILED
    assert not list(site.root.rglob("*escape*"))


def test_a_trace_that_is_cut_short_is_partial_whatever_the_agent_says(site, tmp_path):
    event = '{"ph": "X", "cat": "cpu_op", "name": "op", "pid": 1, "tid": 1, "ts": 2, "dur": 1}'
    (tmp_path / "kineto").write_text(f'{{"traceEvents": [{event}, {event[:30]}')
    (tmp_path / "spans").write_text('{"t": "step", "n": 0, "start": 1000, "end": 9000}\n')
    site.client.info()
    with FakeAgent(site.settings.agent_socket) as agent, ExitStack() as stack:
        capture, kinds = arm(site, agent), ["kineto", "spans"]
        files = [stack.enter_context(open(tmp_path / kind)).fileno() for kind in kinds]
        target = {"state": "STATE_COMPLETE", "steps": 1}
        agent.send(files, result={"capture_id": capture.id, "target": target, "artifacts": kinds})
        assert "cut short" in site.result(capture, State.PARTIAL).targets[0].reason


def test_an_artifact_of_a_later_recorder_is_stored_with_a_warning(site, tmp_path):
    lines = [
        {"t": "name", "id": 1, "name": "op", "cat": "cpu_op", "args": {}},
        {"t": "span", "name": 1, "tid": 1, "start": 2000, "end": 3000},
        {"t": "step", "n": 0, "start": 1000, "end": 9000},
    ]
    (tmp_path / "spans").write_text("".join(json.dumps(line) + "\n" for line in lines))
    site.client.info()
    with FakeAgent(site.settings.agent_socket) as agent, open(tmp_path / "spans") as spans:
        capture, target = arm(site, agent), {"state": "STATE_COMPLETE", "steps": 1}
        result = {"capture_id": capture.id, "target": target, "artifacts": ["spans", "future"]}
        agent.send([spans.fileno()] * 2, result=result)
        [target] = site.client.wait(capture.id).targets
    assert [artifact.kind for artifact in target.artifacts] == ["spans", "future"]
    assert "Upgrade profd" in target.notes[0]


def test_ids_and_file_names_cannot_escape_the_store(site):
    site.client.info()
    (site.root / "manifest.json").write_text('{"format": 1, "capture": {"id": "x"}}')
    for text in ("..", "../", "/", "", ".", "../store", "\0", "a" * 100_000):
        for call in (site.client.capture, site.client.remove, site.client.summary):
            with pytest.raises(NotFound):
                call(text)
    with FakeAgent(site.settings.agent_socket) as agent:
        capture = arm(site, agent)
    with grpc.insecure_channel(site.settings.control_address) as channel:
        request = daemon_pb2.ReadArtifactRequest(id=capture.id, file="../../manifest.json")
        with pytest.raises(grpc.RpcError, match="has no artifact"):
            next(daemon_pb2_grpc.DaemonServiceStub(channel).ReadArtifact(request))


@pytest.mark.parametrize(
    "data",
    [
        b"x" * (2 << 20),
        b"not json\n",
        b"[" * 100_000 + b"\n",
        b'{"status": {"step": -1}}\n',
        b'{"status": {"command": "\\ud800"}}\n',
        b'{"result": {"artifacts": ["kineto"]}}\n',
        b'{"scopes": {"scopes": [' + b"{}," * 100_000 + b"{}]}}\n",
        b"{}\n" * 100_000,
    ],
    ids=lambda data: repr(data[:24]),
)
def test_an_agent_that_breaks_the_protocol_is_cut_off(shared_site, data):
    shared_site.client.info()
    with FakeAgent(shared_site.settings.agent_socket) as agent:
        with suppress(ConnectionError):
            agent.socket.sendall(data)
        assert agent.was_cut_off()
    assert shared_site.client.processes() == []


def test_mutated_messages_never_hurt_the_daemon_or_leak_its_descriptors(site):
    daemon = psutil.Process(site.client.info().pid)
    with FakeAgent(site.settings.agent_socket) as agent:
        capture_id = arm(site, agent).id
    site.client.wait(capture_id)
    before = daemon.num_fds()
    values = [None, -1, 2**70, 1e308, "", "\0", capture_id, [], {}, True, "STATE_COMPLETE", 99]

    def mutated(value, rng):
        if rng.random() < 0.15:
            return rng.choice(values)
        return {k: mutated(v, rng) for k, v in value.items()} if isinstance(value, dict) else value

    target = {"state": "STATE_FAILED", "steps": 1, "pause_ms": 1, "reason": "r"}
    worker = {"role": "ROLE_WORKER", "rank": 1, "recorder_reason": "r"}
    bodies = {
        "hello": {"protocol": 1, "process": worker, "known": ["a"]},
        "status": {"role": "ROLE_WORKER", "step_ms": 1, "refusal": "no", "command": "c"},
        "progress": {"capture_id": capture_id, "state": "STATE_RECORDING", "steps": 1},
        "result": {"capture_id": "..", "target": target, "artifacts": ["spans"]},
        "attach": {"capture_id": capture_id},
    }
    with open(__file__) as file:
        for seed in range(300):
            rng = random.Random(seed)
            with FakeAgent(site.settings.agent_socket, hello=seed % 3) as agent, suppress(OSError):
                for kind in rng.choices(list(bodies), k=4):
                    files = [file.fileno()] * rng.choice([0, 1, 1, 40])
                    agent.send(files, **{kind: mutated(bodies[kind], rng)})
    eventually(lambda: site.client.processes() == [] and daemon.num_fds() <= before)


def test_a_stalled_subscriber_is_cut_off_and_holds_up_no_other():
    async def scenario():
        bus = Bus()
        with bus.subscribe() as stalled, bus.subscribe() as reading:
            events = aiter(reading)
            for pid in range(MAX_BACKLOG + 10):
                bus.publish("agent.joined", pid=pid)
                assert (await anext(events)).pid == pid
            with pytest.raises(Busy, match="behind"):
                async for _ in stalled:
                    pass

    asyncio.run(scenario())


def test_a_flood_of_requests_meets_limits_while_a_capture_goes_on(site):
    job = site.job("basic.train")
    capture = site.trigger(job, until=State.RECORDING, until_stopped=True, scopes=("user",))
    with ExitStack() as stack:
        streams = [site.client.events() for _ in range(MAX_SUBSCRIBERS + 1)]
        with pytest.raises(Busy, match="event streams"):
            next(streams[-1])
        connections = [FakeAgent(site.settings.agent_socket, hello=False) for _ in range(50)]
        for connection in connections:
            stack.enter_context(connection)
        assert connections[-1].was_cut_off()

        def trigger(_):
            with pytest.raises(ProfdError, match=r"busy|in progress"):
                site.trigger(job)

        with ThreadPoolExecutor(50) as pool:
            list(pool.map(trigger, range(300)))
        site.client.stop(capture.id)
        assert [site.result(capture)] == site.client.captures()
    job.finish()
