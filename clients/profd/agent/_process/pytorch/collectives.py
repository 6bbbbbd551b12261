"""Cuts a dump of torch's flight recorder of collectives down to a `Collectives` message.

The agent uses this on its own process's dump, and profctl on dump files. So it needs no torch.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any
from zlib import crc32

from profd.agent._shared.paths import describe_torch_stack, is_own

Entry = Mapping[str, Any]

SITE_OWN_FRAMES, SITE_DEPTH = 3, 32
"""A call is known by its stack up to this many of the job's own frames, as one may be a helper."""
_HISTORY = 200
_KEPT_OF_EACH_GROUP, _KEPT_FINISHED = 4, 8
# Together these keep a record within one message.
_MAX_CALLS = 300
_MAX_GROUPS = 200
_MAX_TEXT = 200
_MAX_RANKS_TEXT = 2000
_PEER = r" \d+(?:->|<-)(\d+)$"


def condense(dumps: Iterable[Mapping[str, Any]], members: Mapping[str, Sequence[int]]) -> Any:
    """`members` has each group's ranks by its name, in the group's own order."""
    calls, counts, first_index = [], [], 0
    history: list[str] = []
    for dump in dumps:  # each back end may have a recorder of its own
        entries, status = dump.get("entries") or (), dump.get("pg_status") or {}
        finished = _finished(entries, status)
        calls += [_call(entries[at], finished[at], members) for at in _kept(entries, finished)]
        counts += [
            {"group_id": int(key), "finished": max(int(row["last_completed_collective"]), 0)}
            for key, row in status.items()
        ]
        end = finished.index(False) + 1 if False in finished else len(entries)
        recent = entries[max(end - _HISTORY, 0) : end]
        if len(recent) > len(history) and _is_unbroken(recent):
            history, first_index = _signatures(recent), recent[0]["record_id"]
    calls.sort(key=lambda call: call["time"])
    if len(calls) > _MAX_CALLS:
        waiting = [call for call in calls if not call["finished"]][: _MAX_CALLS // 2]
        kept = set(map(id, (*waiting, *calls[len(waiting) - _MAX_CALLS :])))
        calls = [call for call in calls if id(call) in kept]
    used = {call["group"] for call in calls}
    names = sorted(members, key=lambda name: name not in used)[:_MAX_GROUPS]
    return {
        "groups": [{"name": name[:_MAX_TEXT], "ranks": _runs(members[name])} for name in names],
        "calls": calls,
        "counts": counts[:_MAX_GROUPS],
        "history": history,
        "first_index": first_index,
    }


def _finished(entries: Sequence[Entry], status: Mapping[str, Any]) -> list[bool]:
    """Some only ever retire an entry. NCCL's first back end also retires one that has timed out."""
    flags = [
        entry["state"] == "completed"
        or (entry.get("retired", False) and not entry["profiling_name"].startswith("nccl:"))
        for entry in entries
    ]
    if all(flags):
        return flags
    # NCCL never updates the entries of a batch, but only the "coalesced" one that follows them.
    batches = {
        _batch(entry): flag
        for entry, flag in zip(entries, flags, strict=True)
        if entry["profiling_name"].endswith("coalesced")
    }
    batching = {key[0] for key in batches}
    for at, entry in enumerate(entries):
        if not flags[at] and entry["profiling_name"].startswith("nccl:"):
            row = status.get(str(entry.get("pg_id")), {})
            done = int(row.get("last_completed_collective", -1))
            is_idle = done == int(row.get("last_enqueued_collective", -2))
            is_past = entry.get("is_p2p") and _batch(entry)[0] in batching
            is_past = is_past and entry["p2p_seq_id"] <= done
            flags[at] = batches.get(_batch(entry), bool(is_idle or is_past))
    return flags


def _batch(entry: Entry) -> tuple[str, int, int]:
    return entry["process_group"][0], entry["collective_seq_id"], entry.get("p2p_seq_id", 0)


def _kept(entries: Sequence[Entry], finished: Sequence[bool]) -> list[int]:
    """Of each group: the last calls that finished, the first that did not, and the very last."""
    groups: dict[str, tuple[list[int], list[int]]] = {}
    for at, entry in enumerate(entries):
        groups.setdefault(entry["process_group"][0], ([], []))[finished[at]].append(at)
    count, kept = _KEPT_OF_EACH_GROUP, set[int]()
    for waiting, done in groups.values():
        kept.update(done[-_KEPT_FINISHED:], waiting[:count], waiting[-1:])
    return sorted(kept)


def _call(entry: Entry, finished: bool, members: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    group, description = entry["process_group"]
    backend, _, name = entry["profiling_name"].rpartition(":")
    side = "output" if name == "scatter" else "input"  # only its root has an input
    call = {
        "group": group[:_MAX_TEXT],
        "description": "" if description == "undefined" else description[:_MAX_TEXT],
        "group_id": entry.get("pg_id", 0),
        "backend": backend[:_MAX_TEXT],
        "sequence": entry["collective_seq_id"],
        "name": re.sub(_PEER, "", name)[:_MAX_TEXT],
        "point_to_point": bool(entry.get("is_p2p")),
        "started": entry["state"] != "scheduled",
        "finished": finished,
        "dtype": "".join(entry.get(f"{side}_dtypes", ())[:1])[:_MAX_TEXT],
        "shape": _shape(entry[f"{side}_sizes"]),
        "elements": sum(map(prod, entry[f"{side}_sizes"])),
        "output_elements": sum(map(prod, entry["output_sizes"])),
        "time": entry["time_created_ns"] / 1e9,
    }
    if (peer := re.search(_PEER, name)) and int(peer[1]) < len(members.get(group, ())):
        call["peer"] = members[group][int(peer[1])]
    if frames := entry.get("frames"):
        call.update(place_of(frames), outside_loop=bool(entry.get("outside_loop")))
    return call


def place_of(frames: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A call's `where`, `callers` and `site`. The last has no paths, as hosts may differ."""
    lines: list[str] = []
    own: list[str] = []
    for frame in (each for each in frames if each["filename"].endswith((".py", ">"))):
        if len(own) < SITE_OWN_FRAMES and len(lines) <= SITE_DEPTH:
            lines.append(f"{frame['name']}:{frame['line']}")
            if is_own(frame["filename"]):
                own.append(describe_torch_stack([frame])[-_MAX_TEXT:])
    site = crc32(" ".join(lines).encode(errors="replace"))
    return {"where": describe_torch_stack(frames), "callers": own[1:], "site": site}


def _shape(sizes: Sequence[Sequence[int]]) -> str:
    return "+".join("x".join(map(str, each)) or "1" for each in sizes[:4])[:_MAX_TEXT]


def _is_unbroken(entries: Sequence[Entry]) -> bool:
    """A dump of the active entries alone has gaps."""
    return bool(entries[-1]["record_id"] - entries[0]["record_id"] == len(entries) - 1)


def _signatures(entries: Sequence[Entry]) -> list[str]:
    """What each call was, in words that are equal in ranks that run the same code.

    gloo's sends and receives have no entries, but each leaves a gap in its group's `op_id`.
    """
    found = []
    last: dict[int, int] = {}
    for entry in entries:
        group, operation = entry.get("pg_id", 0), entry.get("op_id", 0)
        gap, last[group] = operation - last.get(group, operation - 1), operation
        name = entry["profiling_name"][:_MAX_TEXT].partition(" ")[0]
        found.append(f"{group} {gap} {name}|{sum(map(prod, entry['input_sizes']))}")
    return found


def _runs(ranks: Sequence[int]) -> str:
    """Ranks as runs of `first:last:stride`, since a world may have many thousands."""
    ordered, runs, at = sorted(ranks), [], 0
    while at < len(ordered):
        end = min(at + 1, len(ordered) - 1)
        stride = ordered[end] - ordered[at]
        while end + 1 < len(ordered) and ordered[end + 1] - ordered[end] == stride:
            end += 1
        runs.append(f"{ordered[at]}:{ordered[end]}:{stride or 1}")
        at = end + 1
    return text if len(text := " ".join(runs)) <= _MAX_RANKS_TEXT else ""
