"""Reads the lines around a finding's place, from the job's files as they are on this host now."""

from __future__ import annotations

import ast
import warnings
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from profd.model._secrets import mask
from profd.trace import Frame

_AROUND = 3
_MAX_BYTES = 2 << 20
_MAX_LINE = 200
_UNREADABLE = "Its source is not shown: the file cannot be read on the host that wrote this report."
_DIFFERENT = "Its source is not shown: the file no longer has that function at that line."
_CHANGED = "The file has changed since the job started, so these may not be the lines that ran."


def excerpt(frame: Frame, started: float | None) -> dict[str, Any]:
    """`started` is when the job read its code, in Unix time.

    A trace may name any file, so only Python code that has the frame's function is quoted.
    """
    path = Path(frame.file)
    try:
        if path.suffix != ".py" or not path.is_file() or path.stat().st_size > _MAX_BYTES:
            return {"note": _UNREADABLE}
        text, changed = decode_source(path.read_bytes()), path.stat().st_mtime
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (OSError, ValueError, SyntaxError, RecursionError, MemoryError):
        return {"note": _UNREADABLE}
    # All of it, since a secret may begin above the lines that are quoted.
    lines = mask(text).removesuffix("\n").split("\n")
    if not (0 < frame.line <= len(lines) and _has_function(tree, frame)):
        return {"note": _DIFFERENT}
    first = max(frame.line - _AROUND, 1)
    return {
        "first": first,
        "line": frame.line,
        "lines": [line[:_MAX_LINE] for line in lines[first - 1 : frame.line + _AROUND]],
        "note": _CHANGED if started and changed > started else "",
    }


def _has_function(tree: ast.Module, frame: Frame) -> bool:
    name = frame.function.rpartition(".")[2]
    if name.startswith("<"):  # the module itself, a lambda or a comprehension
        return True
    return any(
        min(each.lineno for each in (node, *node.decorator_list)) <= frame.line <= node.end_lineno
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        and node.name == name
        and node.end_lineno
    )
