"""A simulated CUDA device under torch's real CUDA build. docs/dev/simulator.md describes it."""

from tests.simulator.build import library


def environment(**settings):
    """The variables that put a job on the simulator. `slower=2` sets SIMCUDA_SLOWER."""
    cuda, nvml = library("libcuda.so.1"), library("libnvidia-ml.so.1")
    loading = {"LD_PRELOAD": f"{cuda} {nvml}", "TRITON_LIBCUDA_PATH": str(cuda.parent)}
    return loading | _variables(settings)


def nvml_environment(**settings):
    """The variables with which a process finds the simulated NVML, and no CUDA."""
    return {"LD_LIBRARY_PATH": str(library("libnvidia-ml.so.1").parent)} | _variables(settings)


def _variables(settings):
    return {f"SIMCUDA_{name.upper()}": str(value) for name, value in settings.items()}
