"""Runs tests of the hand-off on PyPI's aarch64 wheels of torch, under qemu-user. `make aarch64`.

Only the jobs are emulated. The tests and the daemon are native. Arguments are versions of torch,
and PYTEST_ADDOPTS passes options on.
"""

import compileall
import os
import platform
import shutil
import subprocess
import sys
from functools import partialmethod
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.symbols import VERSIONS, pip_options

ROOT = Path(__file__).parents[1]
HOME = ROOT / ".venv-aarch64"
SYSROOT = "/usr/aarch64-linux-gnu"
COMPILER = "aarch64-linux-gnu-g++"
QEMU = "qemu-aarch64-static"
PYTHON = ".".join(platform.python_version_tuple()[:2])  # so that native pip can compile for it
UNUSED = {"triton", "cuda-bindings"}
CPUINFO = """\
Features : fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp
CPU implementer : 0x41
CPU architecture : 8
CPU variant : 0x4
CPU part : 0xd0c
CPU revision : 1
"""
PATIENCE_S = 900
TESTS = [
    "recorders/kineto/test_native.py",
    "capture/test_capture.py::test_a_trace_holds_exactly_the_steps_that_it_names",
    "capture/test_capture.py::test_an_inline_finish_gives_the_same_trace_and_reports_its_pause",
    "capture/test_capture.py::test_ten_triggers_in_a_row_give_ten_distinct_traces",
    "capture/test_capture.py::test_cancelling_keeps_nothing_and_frees_the_job",
    "capture/test_hazards.py::"
    "test_a_collective_still_in_flight_is_waited_for_or_else_the_trace_is_dropped",
]


def install_python():
    prefix = HOME / f"python{PYTHON}"
    if not (prefix / "bin/python").exists():
        options = ["-qy", "-p", prefix, "--platform", "linux-aarch64", "-c", "conda-forge"]
        subprocess.run(["micromamba", "create", *options, f"python={PYTHON}"], check=True)
        compileall.compile_dir(prefix / f"lib/python{PYTHON}", quiet=2)  # emulated, that is slow
    return prefix / "bin/python"


def install(requirements, folder):
    """Install with dependencies. pip would choose those by this machine's architecture."""
    while requirements:
        pip = [sys.executable, "-m", "pip", "install", *pip_options("aarch64")]
        # With --target, pip does not merge folders that packages share, as NVIDIA's do.
        subprocess.run([*pip, "--target", folder / "new", *map(str, requirements)], check=True)
        new = list(distributions(path=[str(folder / "new")]))
        extras = {canonicalize_name(each.name): each.extras for each in requirements}
        needed = [
            requirement
            for package in new
            for requirement in requirements_of(package, extras[canonicalize_name(package.name)])
        ]
        shutil.copytree(folder / "new", folder, copy_function=os.replace, dirs_exist_ok=True)
        shutil.rmtree(folder / "new")
        skipped = UNUSED | {canonicalize_name(p.name) for p in distributions(path=[str(folder)])}
        requirements = [each for each in needed if canonicalize_name(each.name) not in skipped]


def requirements_of(package, extras):
    machines = [{"platform_machine": "aarch64", "extra": extra} for extra in ("", *extras)]
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or any(map(requirement.marker.evaluate, machines)):
            requirement.marker = None
            yield requirement


def install_torch(version):
    folder = HOME / f"torch{version}-py{PYTHON}"
    if not (folder / "installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        install([Requirement(name) for name in (f"torch=={version}", "numpy", "psutil")], folder)
        (folder / "installed").touch()
    return folder


def build_root(root):
    """Files that qemu shows in place of this machine's: the C library, and a Neoverse N1.

    Given an x86 processor's description, torch's cpuinfo crashes at import, and oneDNN complains.
    """
    (root / "lib").symlink_to(f"{SYSROOT}/lib")
    (root / "proc").mkdir()
    cores = range(os.cpu_count())
    (root / "proc/cpuinfo").write_text("".join(f"processor : {n}\n{CPUINFO}\n" for n in cores))
    for core in cores:
        registers = root / f"sys/devices/system/cpu/cpu{core}/regs/identification"
        registers.mkdir(parents=True)
        (registers / "midr_el1").write_text("0x00000000414fd0c1\n")
    return root


def build_guard(folder):
    """qemu 7 keeps a record of each reserved page, so this guard reserves 32 GB and not 4 TB."""
    before, after = (ROOT / "tests/support/guard_allocator.cpp").read_text().split("{1} << 42")
    library = folder / "guard.so"
    command = [COMPILER, "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=f"{before}{{1}} << 35{after}", text=True, check=True)
    return library


@pytest.fixture(scope="session", autouse=True)
def emulated_jobs(tmp_path_factory):
    """With this module as a plugin of pytest, every job that a test starts is emulated."""
    from tests.support.site import Job, Site  # only now may pytest rewrite its assertions

    root = build_root(tmp_path_factory.mktemp("root"))
    python, guard, start = install_python(), build_guard(root), Site.start
    packages = install_torch(os.environ["AARCH64_TORCH"])

    def start_emulated(site, command, env=(), **options):
        assert command[0] == sys.executable
        env = {**dict(env), "PYTHONPATH": f"{packages}:{ROOT / 'clients'}"}
        qemu = [QEMU, "-cpu", "neoverse-n1", "-L", root]
        if env.pop("LD_PRELOAD", None):
            qemu += ["-E", f"LD_PRELOAD={guard}"]
        return start(site, [*qemu, python, *command[1:]], env=env, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Site, "start", start_emulated)
        patch.setattr(Job, "expect", partialmethod(Job.expect, timeout=PATIENCE_S))
        patch.setenv("CXX", COMPILER)
        yield


def passes(version):
    print(f"== torch {version}", flush=True)
    install_torch(version)
    options = ["-q", "-p", "tests.aarch64", f"--timeout={2 * PATIENCE_S}"]
    command = [sys.executable, "-m", "pytest", *options, *(f"tests/agent/{t}" for t in TESTS)]
    env = {**os.environ, "AARCH64_TORCH": version}
    return subprocess.run(command, cwd=ROOT, env=env).returncode == 0


def main():
    if missing := [name for name in (QEMU, COMPILER, "micromamba") if not shutil.which(name)]:
        sys.exit(f"Put {' and '.join(missing)} on PATH. docs/dev/safety.md has their sources.")
    if failed := [version for version in sys.argv[1:] or VERSIONS if not passes(version)]:
        sys.exit(f"Failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
