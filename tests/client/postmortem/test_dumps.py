"""`profctl postmortem DIR`."""

import json
import os
import pickle
import random
import shutil

import pytest

from profd.client import diagnose_dumps
from profd.client._pickles.child import DUMP, MAX_FILE_BYTES
from tests.support import dumps
from tests.support.site import ROOT

PUBLISHED = ROOT.parent / "shared/data/nccl_hangs"
published = pytest.mark.skipif(not PUBLISHED.exists(), reason="needs NVIDIA's published dumps")


def made_up():
    programs = [dumps.grid_step(rank, 2, 2) * 3 for rank in range(4)]
    del programs[2][8:]
    return dumps.run(programs)


@pytest.fixture
def folder(tmp_path):
    return dumps.write(made_up(), tmp_path / "dumps")


@published
@pytest.mark.parametrize(
    ("name", "kind", "culprits"),
    [("gpu_error_1st", "device_stopped", [12, 14]), ("lock_gil_1st", "absent", [9, 14])],
)
def test_a_real_hang_names_exactly_its_injected_ranks(site, tmp_path, name, kind, culprits):
    answer = site.json("postmortem", PUBLISHED / name)
    assert (answer["kind"], answer["culprits"]) == (kind, culprits)
    assert len(answer["processes"]) == 16
    assert len(site.profctl("postmortem", PUBLISHED / name).stdout.splitlines()) <= 24
    copy = shutil.copytree(PUBLISHED / name, tmp_path / name, copy_function=shutil.copyfile)
    copy.chmod(0o700)
    (copy / "_dump_13").unlink()
    os.truncate(copy / "_dump_10", 2000)
    assert list(diagnose_dumps(copy).culprits) == culprits


def test_it_needs_no_daemon_and_has_the_keys_of_a_post_mortem(site, folder):
    answer = site.json("postmortem", folder)
    assert answer["culprits"] == [2] and not site.settings.directory.exists()
    keys = {"pid", "rank", "exit_status", "signal", "exception", "step", "where", "operators"}
    assert all(keys <= process.keys() for process in answer["processes"])
    assert answer["processes"][0]["where"] == "step (train.py:11)"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_dumps_read_like_pickles(tmp_path, folder, encoding):
    for rank, dump in enumerate(made_up()):
        for row in dump["pg_status"].values():
            row.update({key: str(value) for key, value in row.items()})  # as torch writes them
        (tmp_path / f"rank {rank}.json").write_text(json.dumps(dump, indent=1), encoding)
    (tmp_path / "train.log").write_text("hello")
    assert diagnose_dumps(tmp_path) == diagnose_dumps(folder)


def test_ranks_that_are_missing_or_cut_short_are_said_to_be(folder):
    (folder / "nccl_trace_rank_1").unlink()
    os.truncate(folder / "nccl_trace_rank_0", 900)
    diagnosis = diagnose_dumps(folder)
    assert diagnosis.culprits == (2,) and "Nothing is known of ranks 0-1" in diagnosis.finding
    assert "cut short" in diagnosis.notes[0] and diagnosis.notes[1] == "There is no dump of rank 1."


def test_a_dump_that_an_earlier_run_left_is_not_believed(tmp_path):
    found = made_up()
    found[3] = dumps.run([dumps.grid_step(rank, 2, 2) for rank in range(4)])[3]
    assert 3 in diagnose_dumps(dumps.write(found, tmp_path)).culprits
    for entry in found[3]["entries"]:
        entry["time_created_ns"] -= 86_400 * 10**9
    diagnosis = diagnose_dumps(dumps.write(found, tmp_path))
    assert diagnosis.culprits == (2,) and "an earlier run's" in diagnosis.notes[0]


def test_dumps_of_two_jobs_name_no_rank(tmp_path):
    other = dumps.run([dumps.grid_step(rank, 4, 1) for rank in range(4)])
    diagnosis = diagnose_dumps(dumps.write([*made_up()[:3], other[3]], tmp_path))
    assert diagnosis.culprits == () and "not all from one run" in diagnosis.finding


def test_no_pickle_runs_code(folder):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "nccl_trace_rank_0").write_bytes(pickle.dumps({"entries": [Payload()]}))
    diagnosis = diagnose_dumps(folder)
    assert diagnosis.culprits == (2,) and "would run posix.mkdir" in diagnosis.notes[0]
    assert not (folder / "ran").exists()


COSTLY = {
    "a memo of 64 GB": b"\x80\x02Nr\xff\xff\xff\xff.",
    "a key that takes 2**99 steps to hash": b"\x80\x02})" + b"2\x86" * 99 + b"Ns.",
    "a key too deep for the stack": b"\x80\x02})" + b"\x85" * 10**6 + b"Ns.",
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_small_pickle_that_costs_much_is_refused_and_the_rest_are_read(folder, name):
    (folder / "nccl_trace_rank_0").write_bytes(COSTLY[name])
    diagnosis = diagnose_dumps(folder)
    assert diagnosis.culprits == (2,) and "memory" in diagnosis.notes[0]


def test_a_file_past_the_limit_is_not_read(site, folder):
    os.truncate(path := folder / "nccl_trace_rank_0", MAX_FILE_BYTES[DUMP] + 1)
    assert "larger than 64 MB" in site.profctl("postmortem", path, status=1).stderr


def test_damage_anywhere_gives_an_answer(tmp_path):
    rng, [first, *_] = random.Random(0), made_up()
    for rank in range(200):
        dump = json.loads(json.dumps(first))
        part = rng.choice([dump, dump["pg_config"]["0"], *dump["entries"][-9:]])
        part[rng.choice(list(part))] = rng.choice([None, -1, 2**70, 1e300, "", "x", [], [[-1]], {}])
        (tmp_path / f"r{rank}").write_text(json.dumps(dump))
    assert len(diagnose_dumps(tmp_path).processes) == 200


@pytest.mark.parametrize(
    ("name", "words"), [("", "holds no dump"), ("nowhere", "no post-mortem or")]
)
def test_a_folder_with_no_dumps_is_an_error(site, tmp_path, name, words):
    assert words in site.profctl("postmortem", tmp_path / name, status=1).stderr
