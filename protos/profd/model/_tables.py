"""Turns lists of records into pandas tables. pandas is imported only when it is asked for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

import msgspec
from msgspec.inspect import StructType, Type, UnionType, type_info

from profd.model._errors import ProfdError


def import_pandas() -> Any:
    try:
        return import_module("pandas")
    except ImportError:
        raise ProfdError("This needs pandas. Install it with `pip install pandas`.") from None


def data_frame(records: Iterable[msgspec.Struct], record_type: type) -> Any:
    """A record inside another gives columns such as `phases.input_ms`. They exist with no row."""
    paths = list(_paths(type_info(record_type)))
    rows = [[_follow(record, path) for path in paths] for record in records]
    return import_pandas().DataFrame(rows, columns=[".".join(path) for path in paths])


def _paths(kind: Type) -> Iterator[tuple[str, ...]]:
    choices = kind.types if isinstance(kind, UnionType) else (kind,)
    if record := next((each for each in choices if isinstance(each, StructType)), None):
        for field in record.fields:
            yield from ((field.name, *rest) for rest in _paths(field.type))
    else:
        yield ()


def _follow(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = getattr(value, name, None)
    return value
