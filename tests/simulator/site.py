"""A site whose jobs run on the simulator. Its daemon and profctl do not."""

from tests.simulator import environment, nvml_environment
from tests.simulator.build import FOLDER
from tests.simulator.machine import Machine
from tests.support.site import ROOT, Site

DEVICES = 4
PROMPT_WATCHDOG = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1"}
"""By default NCCL's watchdog writes its record to the home folder, and lingers for a minute."""


def job_variables():
    """Those that all its jobs share, and so their fork server too."""
    return environment(devices=DEVICES) | {
        "PYTHONPATH": str(ROOT),  # for tests.simulator.device
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(FOLDER / "inductor"),  # away from a real GPU's results
    }


class SimulatedSite(Site):
    fork_server = None

    def __init__(self, **env):
        super().__init__(**env)
        self.machine = Machine(self.root / "machine")
        self.job_env = job_variables() | {"SIMCUDA_MACHINE": str(self.machine.folder)}
        """What `job` and `ranks` add. Pass it to `start` for a command of your own."""
        self.nvml_env = nvml_environment(devices=DEVICES, machine=self.machine.folder)
        """For a process that reads the health of this site's devices."""

    def job(self, program, *args, env=(), **options):
        return super().job(program, *args, env=self.job_env | dict(env), **options)

    def answer(self, program, *args, **options):
        """The `answer` that a job says."""
        return self.job(program, *args, ready=False, **options).expect("answer")
