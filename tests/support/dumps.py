"""Made-up dumps of NCCL's flight recorder, from a small model of ranks that run collectives."""

import pickle
from collections import Counter
from typing import NamedTuple

import msgspec

from profd._diagnosis.hangs.ranks import Rank
from profd.agent._process.pytorch.collectives import condense
from profd.model._collectives import Collectives


class Call(NamedTuple):
    group: tuple
    name: str = "all_reduce"
    size: int = 8
    line: int = 1


def grid_step(rank, width, height):
    """Tensor parallel along a row, data parallel down a column, and then the whole world."""
    row = tuple(range(rank - rank % width, rank - rank % width + width))
    column, world = tuple(range(rank % width, width * height, width)), range(width * height)
    layers = [Call(row, "_all_gather_base", 64, 10), Call(row, "_reduce_scatter_base", 128, 11)]
    return [*layers, *layers, Call(column, size=512, line=20), Call(world, size=1, line=30)]


def run(programs, stopped=None, timing=False):
    """A dump for each rank, once none can go on.

    Every host enqueues its whole program. A device runs its calls in order, each when all members
    have come to an equal one. `stopped` has, by rank, the call at which its device stops.
    """
    at, stopped = dict.fromkeys(range(len(programs)), 0), stopped or {}
    arrived, ready = {}, list(at)
    while ready:
        rank = ready.pop()
        if at[rank] < min(len(programs[rank]), stopped.get(rank, 1e9)):
            call = programs[rank][at[rank]]
            members = arrived.setdefault(call[:3], [])
            members.append(rank)
            for member in arrived.pop(call[:3]) if len(members) == len(call.group) else ():
                at[member] += 1
                ready.append(member)
    names = {}
    return [
        _dump(program, at[rank], timing and at[rank] != stopped.get(rank), names)
        for rank, program in enumerate(programs)
    ]


def _dump(program, done, shows_start, names):
    entries, counts, finished, ids, frames = [], Counter(), Counter(), {}, {}
    for index, call in enumerate(program):
        name, number = (
            str(names.setdefault(call.group, len(names))),
            ids.setdefault(call.group, len(ids)),
        )
        counts[number] += 1
        finished[number] += index < done
        pending = "started" if index == done and shows_start else "scheduled"
        place = {"name": "step", "filename": "train.py", "line": call.line}
        entries.append(
            {
                "record_id": index,
                "pg_id": number,
                "process_group": (name, "default_pg" if type(call.group) is range else "undefined"),
                "thread_name": "python",
                "thread_id": "1",
                "collective_seq_id": counts[number],
                "p2p_seq_id": 0,
                "op_id": counts[number],
                "profiling_name": f"nccl:{call.name}",
                "time_created_ns": 10**18 + index * 10**6,
                "input_sizes": [[call.size]],
                "input_dtypes": ["Float"],
                "output_sizes": [[call.size]],
                "output_dtypes": ["Float"],
                "state": "completed" if index < done else pending,
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": None,
                "retired": index < done,
                "timeout_ms": 600_000,
                "is_p2p": False,
                "frames": [frames.setdefault(call.line, place)],
            }
        )
    return {
        "version": "2.10",
        "pg_config": {
            str(names[g]): {"name": str(names[g]), "desc": "", "ranks": str(list(g))} for g in ids
        },
        "pg_status": {
            str(n): {
                "last_enqueued_collective": counts[n],
                "last_completed_collective": finished[n],
            }
            for n in ids.values()
        },
        "entries": entries,
    }


def as_ranks(dumps):
    def record(dump):
        groups = {name: msgspec.json.decode(g["ranks"]) for name, g in dump["pg_config"].items()}
        return msgspec.convert(condense([dump], groups), Collectives)

    return [Rank(number, record(dump)) for number, dump in enumerate(dumps)]


def write(dumps, folder):
    folder.mkdir(exist_ok=True)
    for rank, dump in enumerate(dumps):
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(dump, 2))
    return folder
