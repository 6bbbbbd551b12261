"""Processes, captures and events as plain values.

They mirror the messages in `profd/v1/*.proto`, which document each field. Only the code that
sends or receives messages uses protobuf types, and `profd.model.wire` converts between the two.
"""

from profd.model._checks import check_options, check_patterns, check_rule, check_selector
from profd.model._errors import (
    Busy,
    Denied,
    Invalid,
    NoAgent,
    NotFound,
    ProfdError,
    Unreachable,
)
from profd.model._goodput import Activity, ProcessGoodput
from profd.model._history import Bucket, PaceChange, Run
from profd.model._memory import (
    DeviceMemory,
    Leak,
    MemorySite,
    MemorySnapshot,
    ProcessMemory,
    TensorBytes,
)
from profd.model._postmortems import Death, Postmortem
from profd.model._records import (
    MANIFEST,
    STORE_FORMAT,
    Artifact,
    Capture,
    DaemonInfo,
    Event,
    Gauge,
    Manifest,
    Options,
    Process,
    ProcessScopes,
    Role,
    Scope,
    ScopeSwitch,
    Selector,
    State,
    Target,
)
from profd.model._stacks import ProcessStacks
from profd.model._watching import (
    Frame,
    Incident,
    ProcessSteps,
    Rule,
    Series,
    Step,
    Thread,
)

__all__ = [
    "MANIFEST",
    "STORE_FORMAT",
    "Activity",
    "Artifact",
    "Bucket",
    "Busy",
    "Capture",
    "DaemonInfo",
    "Death",
    "Denied",
    "DeviceMemory",
    "Event",
    "Frame",
    "Gauge",
    "Incident",
    "Invalid",
    "Leak",
    "Manifest",
    "MemorySite",
    "MemorySnapshot",
    "NoAgent",
    "NotFound",
    "Options",
    "PaceChange",
    "Postmortem",
    "Process",
    "ProcessGoodput",
    "ProcessMemory",
    "ProcessScopes",
    "ProcessStacks",
    "ProcessSteps",
    "ProfdError",
    "Role",
    "Rule",
    "Run",
    "Scope",
    "ScopeSwitch",
    "Selector",
    "Series",
    "State",
    "Step",
    "Target",
    "TensorBytes",
    "Thread",
    "Unreachable",
    "check_options",
    "check_patterns",
    "check_rule",
    "check_selector",
]
