import os
import textwrap

import pytest

from profd.plugins.testing import write_sample_capture


@pytest.fixture
def source(tmp_path):
    return write_sample_capture(tmp_path / "capture")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of packages that this process and its children see."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


@pytest.fixture
def install(site):
    """Lays out a distribution as pip would. The plugin is the name `plugin` in `code`."""

    def install(name, code, group="exporters", distribution=None):
        module = distribution or f"third_{name}"
        (site / f"{module}.py").write_text(textwrap.dedent(code))
        info = site / f"{module}-2.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 2.0\n")
        (info / "entry_points.txt").write_text(f"[profd.{group}]\n{name} = {module}:plugin\n")
        # importlib.metadata rereads a folder when its time changes, which a test can outrun.
        os.utime(site, ns=(0, len(list(site.iterdir())) * 10**9))

    return install
