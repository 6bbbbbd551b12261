"""A stored post-mortem stays readable. tests/data/README.md describes the job."""

import json
import shutil

import msgspec

from tests.support.site import ROOT

STORE = ROOT / "tests/data/postmortem_store"


def test_it_opens_whole(site):
    shutil.copytree(STORE, site.settings.store)
    [file] = (STORE / "postmortems").iterdir()
    stored = json.loads(file.read_text())["postmortem"]
    [read] = json.loads(msgspec.json.encode(site.client.postmortems()))
    assert _cut_to(stored, read) == stored

    answer = site.json("postmortem", "--job", "bert")
    assert (answer["id"], answer["kind"], answer["culprits"]) == ("018dd6a1", "signal", [1])
    first, follower = answer["processes"]
    assert (first["signal"], first["step"], first["operators"][-1]) == (11, 40, "FusedBackward")
    assert first["where"] == "Fused.backward (/srv/job/train.py:13)"
    assert (follower["rank"], follower["exit_status"]) == (0, 1)
    summary = site.json("summary", answer["capture_id"])
    assert [step["step"] for step in summary["ranks"][0]["steps"]] == list(range(35, 41))
    assert {op["name"]: op["calls"] for op in summary["ops"]}["FusedBackward"] == 5
    spans = site.spans(site.client.capture(answer["capture_id"]))
    assert sum(span["name"] == "FusedBackward" for span in spans) == 6
    assert "died in step 40, so the figures are of the steps before" in summary["warnings"][0]


def _cut_to(stored, read):
    """Later versions may add fields."""
    if isinstance(stored, dict):
        return {key: _cut_to(value, read[key]) for key, value in stored.items()}
    if isinstance(stored, list):
        return [_cut_to(*pair) for pair in zip(stored, read, strict=True)]
    return read
