"""A typed client of the daemon, and the tools that profctl builds on it.

    with Client() as client:
        capture = client.wait(client.trigger(1234, Options(active_iters=5)).id)
        print(client.summary(capture.id).ops[0])

Nothing here prints. The daemon's values, and all errors, are in `profd.model`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from profd.model import Options, Rule, Selector

__all__ = [
    "AttachResult",
    "Check",
    "Client",
    "DeathDiagnosis",
    "HangDiagnosis",
    "Options",
    "ProcessSnapshot",
    "Profile",
    "Rule",
    "Selector",
    "StepStatistics",
    "attach",
    "compare",
    "diagnose_death",
    "diagnose_dumps",
    "diagnose_hang",
    "doctor",
    "make_certificates",
    "profile",
    "read_snapshot",
    "sample",
    "step_statistics",
]

# Each name is imported at its first use, so that a quick command such as `profctl list` does not
# load psutil, and `profctl run` does not load gRPC.
_MODULES = {
    "AttachResult": "_outside.attach",
    "Check": "_diagnose.doctor",
    "Client": "_client",
    "DeathDiagnosis": "_postmortem",
    "HangDiagnosis": "_diagnose.hang_diagnosis",
    "ProcessSnapshot": "_diagnose.hang_diagnosis",
    "Profile": "_profile",
    "StepStatistics": "_diagnose.steps",
    "attach": "_outside.attach",
    "compare": "_compare.comparison",
    "diagnose_death": "_postmortem",
    "diagnose_dumps": "_postmortem",
    "diagnose_hang": "_diagnose.stacks",
    "doctor": "_diagnose.doctor",
    "make_certificates": "_certificates",
    "profile": "_profile",
    "read_snapshot": "_snapshots",
    "sample": "_outside.sample",
    "step_statistics": "_diagnose.steps",
}

if TYPE_CHECKING:
    from profd.client._certificates import make_certificates
    from profd.client._client import Client
    from profd.client._compare.comparison import compare
    from profd.client._diagnose.doctor import Check, doctor
    from profd.client._diagnose.hang_diagnosis import HangDiagnosis, ProcessSnapshot
    from profd.client._diagnose.stacks import diagnose_hang
    from profd.client._diagnose.steps import StepStatistics, step_statistics
    from profd.client._outside.attach import AttachResult, attach
    from profd.client._outside.sample import sample
    from profd.client._postmortem import DeathDiagnosis, diagnose_death, diagnose_dumps
    from profd.client._profile import Profile, profile
    from profd.client._snapshots import read_snapshot
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
