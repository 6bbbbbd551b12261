"""Converts between the model's values and the protobuf messages with the same fields."""

from __future__ import annotations

from enum import Enum
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import Message
from msgspec import Struct

from profd.model._errors import Busy, Denied, Invalid, NoAgent, NotFound, Unreachable

S = TypeVar("S", bound=Struct)

STATUS_CODES = {
    Invalid: "INVALID_ARGUMENT",
    NotFound: "NOT_FOUND",
    NoAgent: "FAILED_PRECONDITION",
    Busy: "RESOURCE_EXHAUSTED",
    Denied: "PERMISSION_DENIED",
    Unreachable: "UNAVAILABLE",
}
"""The gRPC status that carries each error. Any other travels as INTERNAL."""


def fields(value: Any) -> Any:
    """A value in the form that a message's constructor takes for a field."""
    if isinstance(value, Struct):
        pairs = ((name, getattr(value, name)) for name in value.__struct_fields__)
        return {name: fields(inner) for name, inner in pairs if inner is not None}
    if isinstance(value, Enum):
        return f"{type(value).__name__.upper()}_{value.name}"
    if isinstance(value, str) and not value.isascii():
        return value.encode(errors="replace").decode()  # a file name need not be UTF-8
    if isinstance(value, (tuple, list)):
        return [fields(inner) for inner in value]
    return value


def value(message: Message, kind: type[S]) -> S:
    return msgspec.convert(_plain(message), kind)


def _plain(message: Message) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    field: Any
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        inner = getattr(message, field.name)
        if field.enum_type is not None:
            # An unspecified value, or one that only a newer peer knows, becomes the default.
            if inner and (known := field.enum_type.values_by_number.get(inner)):
                plain[field.name] = known.name.partition("_")[2].lower()
        elif isinstance(inner, Message):
            plain[field.name] = _plain(inner)
        elif isinstance(inner, (str, bytes, int, float)):
            plain[field.name] = inner
        else:
            plain[field.name] = [_plain(item) if field.message_type else item for item in inner]
    return plain
