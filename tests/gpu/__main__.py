"""Checks profd on a GPU, from this checkout, with nothing installed and no network."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = [str(ROOT / folder) for folder in ("clients", "daemon", "plugins", "protos")]
LIMIT_S = 450
_PROBE_S = 90
_PROBE = """
import torch
gpu = torch.cuda.get_device_name(0) if torch.cuda.is_available() else ""
print(torch.__version__, gpu, sep="\\t")
"""
# Ranks meet over loopback, and Inductor compiles without a pool of processes.
_OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="EXPERIMENT", help="default: all")
    parser.add_argument("--cpu", action="store_true", help="run the same jobs on the CPU")
    arguments = parser.parse_args()
    device = "cpu" if arguments.cpu else "cuda"
    if not arguments.cpu and not _announce_gpu():
        return 2

    sys.path[:0] = SOURCES
    try:
        import profd.daemon._server  # noqa: F401  (it has dependencies that the client lacks)
        from tests.gpu.experiments import EXPERIMENTS
        from tests.gpu.runner import run_all
    except ImportError as error:
        print(f"{sys.executable} lacks a dependency of profd ({error}). See docs/dev/gpu.md.")
        return 2
    if unknown := [name for name in arguments.only if name not in EXPERIMENTS]:
        parser.error(f"there is no experiment {unknown[0]}. Choose from {', '.join(EXPERIMENTS)}")
    commands = {
        name: [sys.executable, "-m", "tests.gpu.experiments", name, device]
        for name in arguments.only or EXPERIMENTS
    }
    with tempfile.TemporaryDirectory() as folder:
        _write_metadata(Path(folder))
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        paths = [str(ROOT), *SOURCES, folder, *map(os.path.abspath, inherited)]
        environment = {**os.environ, **_OFFLINE, "PYTHONPATH": os.pathsep.join(paths)}
        return run_all(commands, environment, LIMIT_S - (time.monotonic() - began))


def _announce_gpu():
    """Say which GPU torch sees, if any. A child asks, so that this process never holds it."""
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE], capture_output=True, text=True, timeout=_PROBE_S
        )
    except subprocess.TimeoutExpired:
        print(f"torch did not find a GPU in {_PROBE_S} s. Check that nvidia-smi works.")
        return False
    if probe.returncode:
        error = probe.stderr.strip().rpartition("\n")[2]
        print(f"{sys.executable} cannot run torch ({error}). Try `make gpu PYTHON=...`.")
        return False
    version, _, gpu = probe.stdout.splitlines()[-1].partition("\t")
    if not gpu:
        print(f"There is no GPU: torch {version} of {sys.executable} sees none. Nothing was run.")
        return False
    print(f"{gpu}, torch {version}\n", flush=True)
    return True


def _write_metadata(folder):
    """The daemon reads profd's version from its metadata, which a bare checkout does not have."""
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    metadata = folder / f"profd-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: profd\nVersion: {version}\n")


if __name__ == "__main__":
    sys.exit(main())
