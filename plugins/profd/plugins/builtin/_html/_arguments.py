"""Prepares the arguments that the page shows for a selected span."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from profd.trace import Trace, printable
from profd.trace._model import Ints, parse_args

# These only tie events together, and differ in each. Without them, most spans share their text.
_IDS = re.compile(
    rb'(?<!\\)("(?:External id|external id|Ev Idx|Record function id|Sequence number|Fwd thread id'
    rb'|Trace iteration|correlation|Python id|Python parent id)"\s*:\s*)-?[0-9]+'
)
_MAX_VALUE = 2000
_MAX_BYTES = 32 << 20
_NO_ROOM = [("Arguments", "Left out, to keep this page small. Perfetto shows them.")]

Arguments = list[tuple[str, str]]


def distinct_arguments(trace: Trace, rows: Ints) -> tuple[list[Arguments], Ints]:
    """Lists of names and texts, and each row's index among them. The first list is empty."""
    numbers, size = {b"": 0}, 0
    found: list[Arguments] = [[], _NO_ROOM]
    index = np.zeros(len(rows), np.int64)
    for at, row in enumerate(rows.tolist()):
        raw = _IDS.sub(rb"\1null", trace.raw_args(row))
        if raw not in numbers and (size := size + len(raw)) <= _MAX_BYTES:
            numbers[raw] = len(found)
            found.append(_listed(parse_args(raw)))
        index[at] = numbers.get(raw, 1)
    return found, index


def _listed(args: dict[str, Any]) -> Arguments:
    shapes = _shapes(args.get("Input Dims", args.get("Input dims")), args.get("Input type"))
    pairs = [("Shapes", shapes)] if shapes else []
    for name, value in args.items():
        if value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            pairs.append((name, text))
    return [(printable(name), printable(_cut(text))) for name, text in pairs]


def _shapes(dims: Any, types: Any) -> str:
    """Each input's type and size. Inputs that are not tensors have no dimensions."""
    if not isinstance(dims, list):
        return ""
    if not (isinstance(types, list) and len(types) == len(dims)):
        types = [""] * len(dims)
    inputs = (f"{kind} {_size(dim)}".strip() for dim, kind in zip(dims, types, strict=True) if dim)
    return ", ".join(inputs)


def _size(dims: Any) -> str:
    if isinstance(dims, list) and all(isinstance(each, int) for each in dims):
        return "×".join(map(str, dims))
    return json.dumps(dims)


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_VALUE else f"{text[:_MAX_VALUE]}…"
