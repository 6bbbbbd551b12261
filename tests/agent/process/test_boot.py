"""Starting the agent adds nothing to a program's output, on any Python."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from profd.agent._shared.paths import BOOT_FOLDER
from profd.client._environment import with_agent

PYTHON_3_ONLY = (ast.AnnAssign, ast.JoinedStr, ast.Nonlocal, ast.YieldFrom, ast.Starred)


def output(site, *command, agent=True, **env):
    env = {**site.env, "PYTHONDONTWRITEBYTECODE": "1", **env}
    env = with_agent(env) if agent else env
    done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=site.root)
    return done.returncode, done.stdout, done.stderr


def test_sitecustomize_has_only_syntax_that_python_2_knows():
    tree = ast.parse(Path(BOOT_FOLDER, "sitecustomize.py").read_bytes().decode("ascii"))
    ast.parse(ast.unparse(tree), feature_version=(3, 4))
    for node in ast.walk(tree):
        assert not isinstance(node, PYTHON_3_ONLY), ast.unparse(node)
        for field in ("annotation", "returns", "kwonlyargs", "cause"):
            assert not getattr(node, field, None), ast.unparse(node)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("micromamba"), reason="installs old Pythons with micromamba")
@pytest.mark.parametrize("version", ["2.7", "3.6", "3.9"])
def test_an_old_python_is_silent_and_runs_its_own_sitecustomize(site, tmp_path, version):
    home = tmp_path / "python"
    create = ["micromamba", "create", "-qy", "-p", home, "-c", "conda-forge", f"python={version}"]
    subprocess.run(create, check=True)
    command = (home / "bin/python", "-Werror", "-c", "import sys; print(sys.path)")
    assert output(site, *command) == output(site, *command, agent=False)
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    status, printed, errors = output(site, *command, PYTHONPATH=str(tmp_path))
    assert (status, printed.split()[0], errors) == (0, "mine", "")


def test_an_import_that_the_agent_waits_for_warns_and_fails_as_with_no_agent(site):
    (site.root / "torch.py").write_text("import warnings; warnings.warn('old', stacklevel=2); 1/0")
    command = (sys.executable, "-c", "import torch")
    expected = output(site, *command, agent=False)
    assert "ZeroDivisionError" in expected[2]
    assert output(site, *command) == expected


@pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 keeps a wrapper in the traceback")
def test_a_spawn_that_fails_has_its_own_traceback(site):
    code = """
import multiprocessing.spawn
multiprocessing.current_process()._inheriting = True
multiprocessing.spawn.get_preparation_data("child")
"""
    expected = output(site, sys.executable, "-c", code, agent=False)
    assert "bootstrapping phase" in expected[2]
    assert output(site, sys.executable, "-c", code) == expected


@pytest.mark.skipif(sys.version_info < (3, 12), reason="is about 3.12's warning of a fork")
def test_a_fork_shows_no_warning_again(site):
    code = """
import os, warnings
for _ in range(2):
    warnings.warn("once")
    os.waitpid(os.fork() or os._exit(0), 0)
"""
    assert output(site, sys.executable, "-c", code) == (0, "", "<string>:4: UserWarning: once\n")
