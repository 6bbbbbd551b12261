"""Reads torch.compile's own record of its compilations. Nothing here imports `torch._dynamo`."""

from __future__ import annotations

import re
import sys
from typing import Any

from profd.agent._shared.installed import marked

UNKNOWN_GUARD = "unknown"
"""The reason for a recompilation whose failed guard torch has not kept."""

_KEPT = 50
_MAX_TEXT = 300
_LIMIT = r"(recompile|cache_size)[ _]limit"
_CACHE_ENTRY = r"^[!\d/_]+: "


def recent(with_backward: bool = False, with_refused: bool = False) -> list[dict[str, Any]]:
    """The last compilations that have ended, oldest first. For the link thread.

    Each has `function`, `file`, `line`, `start` and `end` in Unix nanoseconds, and `reason`: the
    guard that failed, or "" for a first compilation.

    A backward graph may be compiled later, at its first call. `with_backward` adds those, each
    with its forward's function and reason, and with the key `backward`. `with_refused` adds the
    recompilations that torch refused because of its limit, with the key `gave_up`.
    """
    utils: Any = sys.modules.get("torch._dynamo.utils")
    try:
        return _read(utils, with_backward, with_refused)[-_KEPT:] if utils else []
    except (AttributeError, RuntimeError, TypeError, ValueError):  # half imported, or unknown torch
        return []


def _read(utils: Any, with_backward: bool, with_refused: bool) -> list[dict[str, Any]]:
    found = []
    forwards: dict[str, dict[str, Any]] = {}
    for metrics in utils.get_compilation_metrics()[-2 * _KEPT :]:
        start, end = getattr(metrics, "start_time_us", 0), getattr(metrics, "end_time_us", 0)
        if not (start and end) or getattr(metrics, "is_runtime", False):
            continue
        times = {"start": int(start) * 1000, "end": int(end) * 1000}
        compile_id = str(getattr(metrics, "compile_id", ""))
        if getattr(metrics, "co_name", None):
            forwards[compile_id] = {
                "function": str(metrics.co_name)[:_MAX_TEXT],
                "file": marked(str(metrics.co_filename or ""))[-_MAX_TEXT:],
                "line": int(metrics.co_firstlineno or 0),
                "reason": _reason(utils, metrics),
                **times,
            }
            found.append(forwards[compile_id])
        elif with_backward and compile_id in forwards:
            found.append({**forwards[compile_id], **times, "backward": True})
        elif with_refused and re.search(_LIMIT, str(getattr(metrics, "fail_reason", ""))):
            # Its record has no function, but the id's first part is that of the earlier ones.
            frame = compile_id.rpartition("/")[0] + "/"
            if same := [each for key, each in forwards.items() if key.startswith(frame)]:
                reason = _reason(utils, metrics) or same[-1]["reason"] or UNKNOWN_GUARD
                found.append({**same[-1], **times, "reason": reason, "gave_up": True})
    return found


def _reason(utils: Any, metrics: Any) -> str:
    if hasattr(metrics, "recompile_reason"):
        reason = metrics.recompile_reason
    else:
        reason = getattr(metrics, "cache_size", 0) and _last_failed_guard(utils, metrics)
    if not reason:
        return ""
    first_line = str(reason).strip().partition("\n")[0]
    return " ".join(re.sub(_CACHE_ENTRY, "", first_line).split())[:_MAX_TEXT] or UNKNOWN_GUARD


def _last_failed_guard(utils: Any, metrics: Any) -> str:
    """An older torch keeps failed guards by function, and not by compilation."""
    wanted = metrics.co_filename, metrics.co_firstlineno, metrics.co_name
    for code, failures in dict(getattr(utils, "guard_failures", {})).items():
        if failures and (code.co_filename, code.co_firstlineno, code.co_name) == wanted:
            return str(failures[-1])
    return UNKNOWN_GUARD
