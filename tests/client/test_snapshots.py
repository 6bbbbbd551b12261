"""`profctl memory FILE`."""

import json
import os
import pickle
import random
from contextlib import suppress

import pytest

from profd.cli._render.snapshots import snapshot_json
from profd.client import read_snapshot
from profd.client._pickles import reading
from profd.model import ProfdError
from tests.support.site import ROOT

PUBLISHED = ROOT.parent / "shared/data/snapshots/oom_old_schema.pickle"
MB = 1 << 20


def frames(line):
    return [
        {"name": "c10::cuda::malloc", "filename": "??", "line": 0},
        {"name": "forward", "filename": "/env/site-packages/torch/nn/linear.py", "line": 1},
        {"name": "step", "filename": "train.py", "line": line},
    ]


def made_up():
    """Line 1 keeps a block in each of eight steps, and line 2 has one at a time."""
    trace = []
    for step in range(8):
        trace += [
            {"action": "alloc", "addr": 100 + step, "size": MB, "frames": frames(1)},
            {"action": "free_requested", "addr": 1, "size": 20 * MB},
            {"action": "free_completed", "addr": 1, "size": 20 * MB},
            {"action": "alloc", "addr": 1, "size": 20 * MB, "frames": frames(2)},
        ]
    trace.append({"action": "oom", "size": 40 * MB, "device_free": 0})
    used = [(MB, 1)] * 8 + [(20 * MB, 2)]
    blocks = [{"size": n, "state": "active_allocated", "frames": frames(at)} for n, at in used]
    holes = [{"size": 6 * MB, "state": "inactive", "frames": []}] * 2
    segments = [
        {"device": 1, "total_size": 40 * MB, "blocks": blocks + holes},
        {"device": 1, "total_size": 30 * MB, "blocks": [{"size": 30 * MB, "state": "inactive"}]},
    ]
    return {"segments": segments, "device_traces": [[], trace]}


def write(tmp_path, content):
    (path := tmp_path / "snapshot.pickle").write_bytes(pickle.dumps(content))
    return path


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs a published snapshot")
def test_a_real_one_of_the_old_schema_gives_its_figures(site):
    answer = site.json("memory", PUBLISHED)
    [device], [line] = answer["devices"], answer["sites"]
    assert (device["device"], device["segments"]) == (0, 176)
    assert (device["reserved_bytes"], device["allocated_bytes"]) == (11_844_714_496, 11_840_159_744)
    assert line["where"].endswith("pytorch_backend.py:190)") and line["bytes"] == 11_840_159_744


def test_it_gives_lines_fragmentation_growth_and_the_failure(site, tmp_path):
    answer = site.json("memory", path := write(tmp_path, made_up()))
    [device] = answer["devices"]
    names = ("reserved", "allocated", "fragmented", "largest_free", "failed")
    assert [device[f"{name}_bytes"] / MB for name in names] == [70, 28, 12, 30, 40]
    assert [(s["where"], s["bytes"] / MB, s["grown_bytes"] / MB) for s in answer["sites"]] == [
        ("step (train.py:2)", 20, 0),
        ("step (train.py:1)", 8, 8),
    ]
    screen = " ".join(site.profctl("memory", path).stdout.split())
    assert "(train.py:1) gained 8 MB" in screen and "expandable_segments" in screen
    assert not site.settings.directory.exists()


@pytest.mark.parametrize(("pool", "fragmented", "largest"), [((0, 0), 12, 30), ((1, 0), 0, 0)])
def test_free_blocks_in_a_graphs_pool_are_no_fragmentation(tmp_path, pool, fragmented, largest):
    segments = [{**each, "segment_pool_id": pool} for each in made_up()["segments"]]
    [device] = read_snapshot(write(tmp_path, segments)).devices
    assert (device.fragmented_bytes, device.largest_free_bytes) == (fragmented * MB, largest * MB)
    assert (device.reserved_bytes, device.allocated_bytes) == (70 * MB, 28 * MB)


def test_the_oldest_is_a_list_of_segments(tmp_path):
    assert (
        read_snapshot(write(tmp_path, made_up()["segments"])).devices[0].allocated_bytes == 28 * MB
    )


def test_no_code_is_run_and_another_file_is_refused(site, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content, words in (({"segments": [Payload()]}, "would run"), ({"a": 1}, "not a snapshot")):
        assert words in site.profctl("memory", write(tmp_path, content), status=1).stderr
    assert not (tmp_path / "ran").exists()


def test_damage_gives_an_answer_or_an_error(tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(8):
        content = json.loads(json.dumps(made_up()))
        part = rng.choice([content["segments"][0], content["segments"][0]["blocks"][0]])
        part[rng.choice(list(part))] = rng.choice([None, -(2**40), 1e300, "x", [[-1]]])
        refused += 1
        with suppress(ProfdError):
            assert read_snapshot(write(tmp_path, content)).devices
            refused -= 1
    assert refused


@pytest.mark.parametrize(("flag", "kind"), [("-v", "RLIMIT_AS"), ("-d", "RLIMIT_DATA")])
def test_a_lack_of_memory_names_the_limit_that_holds(tmp_path, monkeypatch, flag, kind):
    limit = f"import resource as r; r.setrlimit(r.{kind}, (250 << 20, -1)); "
    monkeypatch.setattr(reading, "_BOOTSTRAP", limit + reading._BOOTSTRAP)
    (path := tmp_path / "large.pickle").write_bytes(b"\x80\x04B" + (1 << 30).to_bytes(4, "little"))
    with pytest.raises(ProfdError, match=f"over 250 MB of memory, which is what `ulimit {flag}`"):
        read_snapshot(path)


def failed(used, request, device_free=0, pool=(0, 0), later=()):
    """Line 20 holds `used` MB of a segment of 100, fails in line 30, and is then freed."""
    block = {"addr": 0, "size": used * MB}
    trace = [
        {"action": "alloc", **block, "frames": frames(20)},
        {"action": "oom", "size": request * MB, "device_free": device_free * MB},
        {"action": "free_requested", **block, "frames": frames(40)},
        {"action": "free_completed", **block, "frames": frames(40)},
        *later,
    ]
    trace[1]["frames"] = frames(30)
    free = [{"size": 100 * MB, "state": "inactive"}]
    segment = {"address": 0, "total_size": 100 * MB, "segment_pool_id": pool, "blocks": free}
    return {"segments": [segment], "device_traces": [trace]}


@pytest.mark.parametrize(
    ("content", "said", "unsaid"),
    [
        (failed(100, 20), "step (train.py:20) allocated the most: 100 MB", "fragmented"),
        (failed(70, 60), "Only 30 MB was free.", "fragmented"),
        (failed(70, 40, device_free=15), "30 MB was free but fragmented", "Only"),
        (failed(70, 20, pool=(1, 0)), "CUDA graphs, kept another 30 MB", "fragmented"),
        (failed(70, 40, device_free=500), "set_per_process_memory_fraction", "fragmented"),
        (
            failed(70, 20, later=[{"action": "alloc", "addr": 0, "size": MB}]),
            "what held the memory then is not known",
            "train.py:20",
        ),
    ],
)
def test_a_failure_is_explained_by_the_memory_of_its_moment(tmp_path, content, said, unsaid):
    finding = snapshot_json(read_snapshot(write(tmp_path, content)))["finding"]
    assert " MB in step (train.py:30)." in finding
    assert said in finding and unsaid not in finding
