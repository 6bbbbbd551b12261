"""Which files the report quotes. A trace may come from anywhere."""

import os

import pytest

from profd.plugins.builtin._source import excerpt
from profd.trace import Frame

CODE = "import os\n\n\nclass Net:\n    def forward(self):\n        return 'é'\n"


@pytest.mark.parametrize(
    "content",
    [
        CODE.encode(),
        CODE.encode("utf-8-sig"),
        CODE.replace("\n", "\r\n").encode(),
        CODE.replace("import os", "# coding: latin-1").encode("latin-1"),
    ],
)
def test_code_is_read_as_python_reads_it(tmp_path, content):
    (path := tmp_path / "model.py").write_bytes(content)
    found = excerpt(Frame("Net.forward", str(path), 6), started=path.stat().st_mtime + 1)
    assert (found["first"], found["lines"][-1], found["note"]) == (3, "        return 'é'", "")


def test_a_file_that_has_changed_is_marked_or_left_out(tmp_path):
    (path := tmp_path / "model.py").write_text(CODE)
    assert "has changed" in excerpt(Frame("forward", str(path), 6), started=1.0)["note"]
    for frame in (Frame("forward", str(path), 1), Frame("<module>", str(path), 7)):
        assert list(excerpt(frame, started=1.0)) == ["note"]


def test_nothing_but_python_code_is_quoted(tmp_path):
    (tmp_path / "secrets.env").write_text("TOKEN=1\n")
    (tmp_path / "notes.py").write_text("not Python at all\n")
    os.mkfifo(tmp_path / "pipe.py")
    for name in ("secrets.env", "notes.py", "pipe.py", "missing.py", "nul\0.py"):
        assert list(excerpt(Frame("<module>", f"{tmp_path}/{name}", 1), None)) == ["note"]
