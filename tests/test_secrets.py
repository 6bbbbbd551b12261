"""No secret is stored, logged, served or exported, by whatever way it comes."""

import json
import os
import re
import shutil
import sys
from random import Random

import msgspec
import pytest

from profd.agent._recorders.ring import layout
from profd.client import read_snapshot
from profd.client._transfer import upload
from profd.daemon._store import masking
from profd.model import MANIFEST, Manifest, Options, State
from profd.plugins.builtin import exporters
from profd.trace import load, summarize
from profd.v1 import daemon_pb2 as pb
from tests.support import sources
from tests.support.fake_agent import FakeAgent
from tests.support.planted import contents, issued, leaks, noise, unpacked
from tests.support.ring import FakeRing
from tests.support.site import JOBS, ROOT, eventually

SECRET = noise(Random(1), 24)
EXPORTERS = (exporters.Chrome, exporters.Perfetto, exporters.Speedscope, exporters.Html)


def export_all(trace, folder):
    folder.mkdir()
    for exporter in EXPORTERS:
        exporter().export(trace, folder / f"out{exporter.suffix}")


@pytest.fixture
def careless(site, tmp_path_factory):
    """The job, and its secrets."""
    random, code = Random(74), (JOBS / "careless.py").read_text()
    planted = {name: noise(random, 24) for name in re.findall(r"@(\w+)@", code)}
    planted |= {name: noise(random, 24) for name in ("option", "url", "job")}
    planted["thread"], *tokens = issued(random)
    script = tmp_path_factory.mktemp("job") / "careless.py"
    script.write_text(re.sub(r"@(\w+)@", lambda name: planted[name[1]], code))
    arguments = ["--lr", "3e-4", "--hf-token", planted["option"], f"pg://bob:{planted['url']}@db"]
    env = {"PYTHONPATH": str(JOBS), "PROFD_JOB": f"sweep?token={planted['job']}"}
    site.client.info()
    job = site.start([sys.executable, script, "train", *arguments, *tokens], env=env)
    job.expect("ready")
    return job, [*planted.values(), *tokens]


def test_a_careless_job_leaves_no_secret_in_any_file_or_answer(site, careless, tmp_path):
    (job, secrets), client = careless, site.client
    for recorder in ("ring", "kineto"):
        capture = site.capture(job, active_iters=5, recorder=recorder)
        export_all(trace := site.trace(capture), tmp_path / recorder)
        spans = {span.name: span.args for span in trace.spans()}
        assert spans["fetch ?token=***"].items() >= {"api_key": "***", "layer": 3}.items()
        assert any(re.fullmatch(r"post \{.password.: .\*\*\*.\}", name) for name in spans)
    answers = [client.processes(), client.stacks(job.pid)]
    # As a program in another language gets them, with no client of ours to mask them.
    scopes = client._call("SwitchScopes", pb.SwitchScopesRequest(selector={"pids": [job.pid]}))
    answers.append(str(scopes))
    job.process.stdin.close()
    [postmortem] = eventually(
        lambda: [p for p in client.postmortems() if p.processes[0].capture_id]
    )
    [death] = postmortem.processes
    export_all(site.trace(client.capture(death.capture_id)), tmp_path / "death")
    site.stop_daemon()

    found = contents(site.root, tmp_path) | {"answers": msgspec.json.encode(answers)}
    assert leaks(found, secrets) == []
    assert "train --lr 3e-4 --hf-token *** pg://bob:***@db *** ***" in death.command
    assert death.exception == "ConnectionError: 401 for https://hub.example/api?token=***"
    assert b'password = \\"***\\"' in found[tmp_path / "ring/out.html"]
    assert b"api?token=***" in found[site.settings.log]
    assert any(b"fetch ?token=***" in found[path] for path in site.root.rglob("*.ring.zst"))


@pytest.mark.long
def test_nor_in_its_memory_its_incidents_or_its_samples(site, careless):
    job, secrets = careless
    eventually(lambda: "sessions['***']" in site.client.memory(job.pid, duration_s=1)[0].finding)
    site.profctl("watch", "--pid", job.pid, "--slow", "1ms", "--detach")
    eventually(site.client.incidents)
    found = {
        command: site.profctl(*command.split(), "--pid", job.pid, "--json").stdout.encode()
        for command in ("memory", "incidents", "goodput", "steps", "trigger --sample")
    }
    site.stop_daemon()
    assert leaks(found | contents(site.root), secrets) == []


def old_capture(folder):
    lines = [
        *sources.steps(0, 100),
        sources.name(1, f"get ?token={SECRET}", password=SECRET),
        sources.span(1, 10, 20),
        {"t": "stack", "id": 2, "frames": [["run", f"<cell token={SECRET} >", 1]]},
        {"t": "sample", "stack": 2, "tid": sources.PID, "time": sources.ns(15)},
        {"t": "thread", "tid": sources.PID, "name": f"secret={SECRET}"},
    ]
    events = [sources.op(f"put ?token={SECRET}{n}", n, n + 1, api_key=SECRET) for n in (30, 40)]
    command = f"python train.py --lr 3e-4 {'-v ' * 10}--password {SECRET}"
    target = sources.target(folder, lines, events, command=command)
    target = msgspec.structs.replace(target, state=State.COMPLETE, steps=1)
    return sources.manifest(folder, target, state=State.COMPLETE, options=Options())


def test_an_earlier_releases_capture_opens_whole_and_is_exported_masked(tmp_path):
    trace = load(old_capture(tmp_path / "old"))
    assert leaks(contents(tmp_path / "old"), [SECRET])
    export_all(trace, tmp_path / "out")
    assert leaks(contents(tmp_path / "out"), [SECRET]) == []
    calls = {op.name: op.calls for op in summarize(trace).ops}
    assert (calls, trace.warnings) == ({"get ?token=***": 1, "put ?token=***": 2}, ())
    assert len(set(trace.names)) == len(trace.names)


def test_another_tools_trace_is_masked_in_every_place(tmp_path):
    text = f"token={SECRET}"
    event = {**sources.op(text, 0, 5, cat=text, tid=text, deep=[{"url": text}]), "note": text}
    (path := tmp_path / "trace.json").write_bytes(sources.kineto([event], env={"HF_TOKEN": SECRET}))
    export_all(trace := load(path), tmp_path / "out")
    assert leaks(contents(tmp_path / "out"), [SECRET]) == []
    assert trace.ranks[0].metadata["env"] == {"HF_TOKEN": "***"}


def test_an_earlier_releases_store_is_served_masked_and_imported_masked(site, tmp_path):
    store = shutil.copytree(ROOT / "tests/data/postmortem_store", site.settings.store)
    for path in store.rglob("*.json"):
        planted = rf'"\1":"--password {SECRET} '
        path.write_text(re.sub(r'"(command|exception|name)": ?"', planted, path.read_text()))
    client = site.client
    answers = [client.captures(), client.postmortems(), client.summary("67df2609")]
    answers.append(client._call("GetSummary", pb.GetSummaryRequest(id="67df2609")).json)
    export_all(load(store / "67df2609"), tmp_path / "out")
    assert all(b"--password ***" in msgspec.json.encode(answer) for answer in answers)

    folder = old_capture(tmp_path / "old")
    capture = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest).capture
    imported = upload(site.settings, capture, folder)
    assert client.download(imported.id, tmp_path / "copy").state is State.COMPLETE
    found = contents(store / imported.id, tmp_path / "copy", tmp_path / "out")
    assert leaks(found | {"answers": msgspec.json.encode(answers)}, [SECRET]) == []


def test_an_agents_message_is_masked_and_one_of_nothing_but_names_is_refused(site):
    site.client.info()
    with FakeAgent(site.settings.agent_socket) as agent:
        agent.send(
            caught={
                "number": 1,
                "incident": {"kind": "slow", "time": 1, "where": f"token={SECRET}"},
            }
        )
        agent.serve(until="filed")
        [incident] = site.client.incidents(os.getpid())
        agent.send(status={"command": "key=" * 50_000})
        assert agent.was_cut_off()
    assert incident.where == "token=***"
    assert leaks(contents(site.root), [SECRET]) == []


def test_a_snapshots_frames_are_masked(tmp_path):
    frames = [{"name": "load", "filename": f"/mnt/token={SECRET} copy/a.py", "line": 1}]
    block = {"size": 8, "requested_size": 8, "state": "active_allocated", "frames": frames}
    segment = {"device": 0, "total_size": 8, "allocated_size": 8, "blocks": [block]}
    (path := tmp_path / "snapshot.json").write_text(json.dumps({"segments": [segment]}))
    assert "/mnt/token=***" in repr(read_snapshot(path))


@pytest.mark.parametrize("size", [7, 1000, 1 << 20])
def test_an_artifact_is_masked_wherever_its_blocks_end(size):
    def masked(kind, data):
        blocks = (data[at : at + size] for at in range(0, len(data), size))
        return b"".join(masking.masked(kind, blocks))

    line = b'"ph": "X", "name": "put {"token": "%b"}", "pid": 1,\n"args": {"pwd": "%b"}'
    assert masked("kineto", line % ((SECRET.encode(),) * 2)) == line % (b"***", b"***")

    def ring_with(name):
        ring = FakeRing()
        ring.begin(1, layout.USER, name, key=1)
        ring.end(1, layout.USER, key=1)
        return bytearray().join(ring.memory.sections(layout.SCOPES, 1, 2))

    assert masked("ring", plain := ring_with("aten::mm")) == plain
    named = ring_with(f"get ?token={SECRET}")
    reused = bytearray(named)
    reused[layout.SECTION.size + layout.CHUNK_HEADER.size + 8] = layout.END  # over the name's head
    for data in (named, reused):
        assert leaks({"": b"".join(unpacked(bytes(data)))}, [SECRET])
        assert not leaks({"": b"".join(unpacked(masked("ring", data)))}, [SECRET])
