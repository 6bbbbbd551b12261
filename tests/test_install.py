"""The distribution, as users get it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.site import ROOT, spans_of, step_numbers

FOLDERS = ("clients", "daemon", "plugins", "protos")


def test_no_folder_hides_the_others_and_each_package_is_typed():
    assert list(ROOT.glob("*/profd/__init__.py")) == []
    packages = [
        path.parent for folder in FOLDERS for path in ROOT.glob(f"{folder}/profd/*/__init__.py")
    ]
    assert len(packages) >= 9
    assert [package for package in packages if not (package / "py.typed").exists()] == []


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_demo_runs_from_an_installation_outside_the_checkout(site, tmp_path, way):
    def run(*command, **options):
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source = tmp_path / "source"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, source)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the sdist
        [package] = source.glob("dist/*.whl")
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org")
        for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *step)
        package = f"git+{source.as_uri()}"

    # The new environment borrows the dependencies, but none of this one's profd.
    venv.create(home := tmp_path / "env")
    python = home / "bin/python"
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "profd" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
    no_compiler = os.environ | {"CXX": "/no/compiler"}  # which a wheel does not need
    install = ("-m", "pip", "install", "--no-index", "--no-build-isolation", package)
    run(python, *install, env=no_compiler)
    shutil.rmtree(source)

    where = run(python, "-c", "import profd.daemon; print(profd.daemon.__file__)", cwd=tmp_path)
    assert where.startswith(str(home))
    shown = run(home / "bin/profctl", "demo", env=site.env, cwd=tmp_path)
    assert "aten::" in shown and ("from Kineto" if way == "git" else "from the ring") in shown
    found = [line.split()[1] for line in shown.splitlines() if line.startswith("  Where:")]
    assert set(found) >= {"free_memory", "read_image", "upload_metrics"}, shown
    assert "upload_metrics blocks the step" in shown, shown
    assert (tmp_path / "profd-demo.html").exists()
    warned = "was installed (/no/compiler" in run(home / "bin/profctl", "doctor", env=site.env)
    assert warned == (way == "git")
    assert len(step_numbers(spans_of(tmp_path / "profd-demo.json.gz"))) == 5
