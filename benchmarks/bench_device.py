"""All that is always on, CUDA events included, in a launch-bound job: on a GPU or the simulator."""

import json
import subprocess
from collections.abc import Iterator

import torch

from benchmarks.bench_recorder import always_on
from benchmarks.rows import Row
from tests.support.site import ROOT

_PYTHON = str(ROOT / ".venv-sim/bin/python")
_ASK = "import json, tests.simulator as it; print(json.dumps(it.environment()))"


def measure() -> Iterator[Row]:
    if torch.cuda.is_available():
        yield from always_on("cuda", 41, 5)
    else:
        env = json.loads(subprocess.check_output([_PYTHON, "-c", _ASK], cwd=ROOT))
        yield from always_on("cuda", 41, 5, _PYTHON, **env)
