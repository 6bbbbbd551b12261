"""Processes, captures and events as plain values.

They mirror `profd/v1/capture.proto`, which documents each field. Protobuf types stay at the
edges, where `profd.model.wire` converts them.
"""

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
    Event,
    Manifest,
    Options,
    Process,
    Role,
    State,
    Target,
)

__all__ = [
    "MANIFEST",
    "STORE_FORMAT",
    "Artifact",
    "Busy",
    "Capture",
    "Denied",
    "Event",
    "Invalid",
    "Manifest",
    "NoAgent",
    "NotFound",
    "Options",
    "Process",
    "ProfdError",
    "Role",
    "State",
    "Target",
    "Unreachable",
]
