"""Whose code a file is."""

import importlib.util
import pickle
import shutil
import sys
import threading
from functools import partial

import pytest

from profd._diagnosis import places
from profd._diagnosis.frames import Frame
from profd.agent._process import exceptions, stacks
from profd.agent._shared import paths
from profd.agent._shared.installed import marked
from profd.client import read_snapshot

FILES = {
    "shelf-1.0.dist-info/RECORD": "shelf/__init__.py,,\nshelf_extra/a.py,,\nsingle.py,,\n",
    "Pillow-9.0.dist-info/RECORD": "PIL/Image.py,,\n",
    "bare_name-1.0.dist-info/METADATA": "",
    "listed-1.0.dist-info/top_level.txt": "other\n",
    "edited-1.0.dist-info/RECORD": "__editable__.edited-1.0.pth,,\n",
    "linked-1.0.dist-info/direct_url.json": '{"dir_info": {"editable": true}}',
    "project.egg-info/top_level.txt": "project\n",
}
INSTALLED = ["shelf/__init__.py", "shelf_extra/a.py", "single.py", "PIL/Image.py"]
INSTALLED += ["bare_name/deep/a.py", "other/a.py"]
OWN = ["train.py", "shelf.py", "sing/a.py", "edited/a.py", "linked/a.py", "project/a.py"]


@pytest.fixture
def folder(tmp_path):
    for name, text in (dict.fromkeys(INSTALLED + OWN, "") | FILES).items():
        (file := tmp_path / "libs" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return tmp_path / "libs"


@pytest.mark.parametrize("disk", [None, ""])
def test_only_what_a_distribution_lists_is_a_library(folder, monkeypatch, disk):
    if disk is None:
        monkeypatch.syspath_prepend(f"{folder}/")
        assert importlib.util.find_spec("single")
    found = {name: marked(f"{folder}/{name}", disk) for name in INSTALLED + OWN}
    assert [name for name, path in found.items() if paths.is_library(path)] == INSTALLED
    assert paths.package_of(found["bare_name/deep/a.py"]) == "bare_name"
    assert all((folder / name).samefile(path) for name, path in found.items())
    assert all(marked(path, disk) == path for path in found.values())


@pytest.mark.parametrize(
    ("path", "is_own"),
    [
        ("/tmp/torchinductor_me/ab/cab.py", False),
        (f"/cache/ab/c{'a2' * 25}a.py", False),
        ("<eval_with_key>.3", False),
        ("/libs/torch/nn/modules/linear.py", False),
        ("/job/torchinductor_bench.py", True),
        ("/job/torch/train.py", True),
        ("/job//./train.py", True),
        ("<string>", True),
    ],
)
def test_generated_code_is_not_the_jobs(path, is_own):
    assert paths.is_own(path) == is_own
    named = paths.describe([("main", "<string>", 1), ("f", path, 2)])
    assert named.startswith("f " if is_own else "main ")


def test_a_snapshot_names_the_line_that_called_an_installed_package(folder):
    stack = [
        {"name": "f", "filename": f"{folder}/{n}", "line": 1} for n in ("single.py", "train.py")
    ]
    block = {"size": 8, "state": "active_allocated", "frames": stack}
    (file := folder / "a.pickle").write_bytes(pickle.dumps([{"total_size": 8, "blocks": [block]}]))
    assert read_snapshot(file).sites[0].where == f"f ({folder}/train.py:1)"


def test_samples_and_exceptions_carry_it_to_their_reader(folder, monkeypatch):
    (folder / "single.py").write_text("def call(function):\n    return function()\n")
    monkeypatch.syspath_prepend(folder)
    single = importlib.import_module("single")
    del sys.modules["single"]
    sample = single.call(partial(stacks.stack_of, threading.get_ident()))
    with pytest.raises(ValueError) as caught:
        single.call(partial(int, "x"))
    raised = [Frame(**each) for each in exceptions.describe(caught.value)["frames"]]
    shutil.rmtree(folder)
    marked.cache_clear()
    for stack in (tuple(Frame(*each) for each in sample), tuple(raised)):
        assert (places.package_of(stack[-1]), places.site(stack).file) == ("single.py", __file__)
