"""Processes, captures and events as plain values.

They mirror `profd/v1/capture.proto`, which documents each field. Protobuf types stay at the
edges, where `profd.model.wire` converts them.
"""

from profd.model._checks import check_options, check_patterns, check_selector
from profd.model._errors import (
    Busy,
    Denied,
    Invalid,
    NoAgent,
    NotFound,
    ProfdError,
    Unreachable,
)
from profd.model._records import (
    MANIFEST,
    STORE_FORMAT,
    Artifact,
    Capture,
    DaemonInfo,
    Event,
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

__all__ = [
    "MANIFEST",
    "STORE_FORMAT",
    "Artifact",
    "Busy",
    "Capture",
    "DaemonInfo",
    "Denied",
    "Event",
    "Invalid",
    "Manifest",
    "NoAgent",
    "NotFound",
    "Options",
    "Process",
    "ProcessScopes",
    "ProfdError",
    "Role",
    "Scope",
    "ScopeSwitch",
    "Selector",
    "State",
    "Target",
    "Unreachable",
    "check_options",
    "check_patterns",
    "check_selector",
]
