"""Explains a hang from the dumps of torch's flight recorder, in the form of a post-mortem."""

from __future__ import annotations

import os
from pathlib import Path

from profd._diagnosis.deaths.diagnosis import DeathDiagnosis
from profd._diagnosis.hangs import roots
from profd._diagnosis.hangs.explanation import explain_hang, name_ranks
from profd._diagnosis.hangs.ranks import Rank
from profd.client._postmortem.dumps import read_dumps
from profd.model import Death
from profd.model._checks import as_type

_DESCRIBED = 3


def diagnose_dumps(folder: str | os.PathLike[str]) -> DeathDiagnosis:
    """Explain a hang from the files that torch's flight recorder of collectives has dumped."""
    ranks, notes = read_dumps(Path(as_type("folder", folder, str | os.PathLike)))
    hang = explain_hang(ranks)
    unread = [rank for rank in ranks if not rank.is_read]
    damaged = [rank for rank in unread if "unusable" in rank.detail]
    notes += [f"Rank {rank.number} is left out: {rank.detail}." for rank in damaged[:_DESCRIBED]]
    if rest := [rank.number for rank in damaged[_DESCRIBED:]]:
        notes.append(f"The dumps of {name_ranks(rest)} are unusable too.")
    if absent := sorted({rank.number for rank in unread} - {rank.number for rank in damaged}):
        notes.append(f"There is no dump of {name_ranks(absent)}.")
    finding = hang.finding or "No rank was waiting in a collective when these dumps were written."
    if unread and hang.kind != roots.UNREAD:
        finding += f" Nothing is known of {name_ranks([rank.number for rank in unread])}."
    first = set(hang.culprits)
    return DeathDiagnosis(
        finding=finding,
        culprits=hang.culprits,
        kind=hang.kind,
        processes=tuple(map(_from_dump, sorted(ranks, key=lambda r: r.number not in first))),
        waits=hang.waits,
        notes=tuple(notes),
    )


def _from_dump(rank: Rank) -> Death:
    call = rank.blocked_in or next(reversed(rank.record.calls), None)
    operators = (f"{call.backend}:{call.name}",) if call and not call.finished else ()
    notes = (f"{rank.detail[:1].upper()}{rank.detail[1:]}.",) if rank.detail else ()
    return Death(
        rank=rank.number, where=call.where if call else "", operators=operators, notes=notes
    )
