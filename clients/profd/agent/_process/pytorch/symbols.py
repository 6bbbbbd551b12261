"""Every C++ symbol that the agent binds, and the builds of torch on which it may call them.

`make symbols` looks for each `Symbol` of this module in torch's wheels, so it imports no torch.
"""

from __future__ import annotations

TESTED = ((2, 6), (2, 16))
"""The oldest and newest release on which the agent is tested. It checks any other by itself."""
MACHINES = ("x86_64", "aarch64")


def is_tested(torch_version: str) -> bool:
    """A nightly or a vendor's snapshot, such as 2.14.0a0, is no release."""
    parts = torch_version.partition("+")[0].split(".")
    return all(map(str.isdecimal, parts)) and TESTED[0] <= tuple(map(int, parts[:2])) <= TESTED[1]


class Symbol:
    """A function or variable. A build exports it under one of these mangled names."""

    def __init__(self, *names: str, required: bool = True) -> None:
        self.names = names
        self.required = required
        """Whether there is no hand-off without it."""

    def name_in(self, library: object) -> str:
        """The name that a loaded library has for it, or else the first, for the error to show."""
        return next((name for name in self.names if hasattr(library, name)), self.names[0])


_PROFILER = "_ZN5torch8autograd8profiler"
_DEBUG_INFO = "_ZN3c1020ThreadLocalDebugInfo"
_STRING = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_SAVE = _PROFILER + "14ProfilerResult4saveERK"
SAVE_OLD_ABI = _SAVE + "Ss"

LEAVE = Symbol(_PROFILER + "28disableProfilerInChildThreadEv")
JOIN = Symbol(_PROFILER + "27enableProfilerInChildThreadEv")
DISABLE = Symbol(_PROFILER + "15disableProfilerEv")
SAVE = Symbol(_SAVE + _STRING, SAVE_OLD_ABI)
DESTROY = Symbol(_PROFILER + "14ProfilerResultD1Ev")
DELETE = Symbol("_ZdlPv")
CURRENT_STATE = Symbol(_DEBUG_INFO + "7currentEv")
FORCE_STATE = Symbol(_DEBUG_INFO + "22_forceCurrentDebugInfoESt10shared_ptrIS0_E")

BLOCK_COUNTER = Symbol(
    "_ZZN5torch8profiler4impl19ThreadLocalSubqueue14TorchOpStorage10EventBlockINS1_"
    "21KinetoObserverContext5EventELm512EEC4EvE8counter_",
    required=False,
)
KINETO_LOG_LEVEL = Symbol("_ZN9libkineto6Logger14severityLevel_E", required=False)
DEFAULT_LOG_LEVEL = Symbol("suppressLibkinetoLogMessages", required=False)
C10_LOG_LEVEL = Symbol("FLAGS_caffe2_log_level", required=False)

THREAD_CALLBACKS = Symbol("_ZN2at24get_record_function_tls_Ev", required=False)
ADD_CALLBACK = Symbol("_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE", required=False)
DISABLE_CALLBACK = Symbol("_ZN2at15disableCallbackEm", required=False)
REMOVE_CALLBACK = Symbol("_ZN2at14removeCallbackEm", required=False)
PROFILER_TYPE = Symbol("_ZN5torch8profiler4impl12profilerTypeEv", required=False)

FUNCTION_NAME = Symbol("_ZNK2at14RecordFunction4nameEv", required=False)
MAKE_FUNCTION = Symbol("_ZN2at14RecordFunctionC1EONS_13StepCallbacksE", required=False)
DESTROY_FUNCTION = Symbol("_ZN2at14RecordFunctionD1Ev", required=False)

AUTOGRAD_STATE = Symbol("_ZN3c1013AutogradState13get_tls_stateEv", required=False)

DUMP_BY_BACKEND = "_ZN4c10d13dump_fr_traceEbbbRK" + _STRING
"""From torch 2.15 on, each back end has a recorder of its own."""
DUMP_COLLECTIVES = Symbol(DUMP_BY_BACKEND, "_ZN4c10d13dump_fr_traceB5cxx11Ebbb", required=False)
DUMP_NCCL = Symbol("_ZN4c10d15dump_nccl_traceB5cxx11Ebbb", required=False)

# These two are libstdc++'s, and not in any wheel.
CERR = "_ZSt4cerr"
SET_STREAM_STATE = "_ZNSt9basic_iosIcSt11char_traitsIcEE5clearESt12_Ios_Iostate"
