"""Asks torch's own flight-recorder analyser, torchfrtrace, which ranks are to blame for a hang."""

import gc
import logging

from torch.distributed.flight_recorder.components.builder import build_db
from torch.distributed.flight_recorder.components.config_manager import JobConfig
from torch.distributed.flight_recorder.components.loader import read_dir

# Each collective of a group that lacks a dump counts as a mismatch, so at the default cap of 10
# the analyser would give up long before it reached the fault.
OPTIONS = ["--allow-incomplete-ranks", "--mismatch_cap", "1000000"]


def culprits(folder) -> list[int]:
    """Every rank it reports as "missing" or as a "culprit", and none if it fails.

    A rank without a dump is not blamed for that: of those the analyser says it "cannot decide".
    """
    collecting, disabled = gc.isenabled(), logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        options = JobConfig().parse_args([str(folder), *OPTIONS])
        details, version = read_dir(options)
        # It takes the first trace it reads as correct, so the folder's order would sway the result.
        database = build_db(dict(sorted(details.items())), options, version)
    except Exception:
        return []
    finally:
        logging.disable(disabled)
        if collecting:
            gc.enable()  # read_dir turns the collector off
    blamed = set()
    for collective in database.collectives:
        blamed.update(collective.missing_ranks or (), collective.mismatch_collectives or ())
    return sorted(blamed)
