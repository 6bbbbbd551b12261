"""Converts between the model's values and the protobuf messages with the same fields."""

from __future__ import annotations

from enum import Enum
from functools import cache
from typing import Any, TypeVar, cast

import msgspec
from google.protobuf.message import Message
from msgspec import Struct

from profd.model._errors import Busy, Denied, Invalid, NoAgent, NotFound, Unreachable
from profd.model._secrets import mask

S = TypeVar("S", bound=Struct)

_NUMBERS = frozenset((bool, float, int))
_SCALARS = _NUMBERS | {bytes, str}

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
    """Convert a model value to the dictionaries and lists that a message's constructor takes."""
    if isinstance(value, Struct):
        pairs = zip(value.__struct_fields__, msgspec.structs.astuple(value), strict=True)
        return {
            name: inner if type(inner) in _NUMBERS else fields(inner)
            for name, inner in pairs
            if inner is not None
        }
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, Enum):
        return f"{type(value).__name__.upper()}_{value.name}"
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # a file name need not be UTF-8
    if isinstance(value, (tuple, list)):
        return [fields(inner) for inner in value]
    return value


def value(message: Message, kind: type[S]) -> S:
    """Convert a message to the model value of type `kind`.

    Its texts are masked, since the peer may be of a release that did not do that.
    """
    return msgspec.convert(_to_dict(message), kind)


def _to_dict(message: Message) -> dict[str, Any]:
    plain = dict(_defaults(cast("Any", type(message))))
    field: Any
    for field, inner in message.ListFields():
        if field.enum_type is not None:
            # An unspecified value, or one that only a newer peer knows, becomes the default.
            if known := field.enum_type.values_by_number.get(inner):
                plain[field.name] = known.name.partition("_")[2].lower()
        elif type(inner) is str:
            plain[field.name] = mask(inner)
        elif type(inner) in _SCALARS:
            plain[field.name] = inner
        elif isinstance(inner, Message):
            plain[field.name] = _to_dict(inner)
        elif field.type == field.TYPE_STRING:
            plain[field.name] = list(map(mask, inner))
        else:
            plain[field.name] = [_to_dict(item) if field.message_type else item for item in inner]
    return plain


@cache
def _defaults(kind: Any) -> dict[str, Any]:
    """The defaults of a message's non-optional fields, which `ListFields` leaves out."""
    empty = kind()
    described = kind.DESCRIPTOR.fields
    zeros = {
        f.name: getattr(empty, f.name) for f in described if not (f.has_presence or f.enum_type)
    }
    return {name: zero if type(zero) in _SCALARS else () for name, zero in zeros.items()}
