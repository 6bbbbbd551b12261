"""Shows a command's whole run: its steady steps, its account, and how it ended."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

import click

from profd.cli._args.exports import Exports
from profd.cli._render import result
from profd.cli._render.goodput import goodput_json, print_goodput, print_notes, trains_least
from profd.cli._render.postmortems import diagnosis_json, print_diagnosis
from profd.cli._render.summary import print_summary
from profd.cli._terminal.output import COMPLETE, note, print_json, safe
from profd.client import Client, Profile
from profd.model import ProfdError
from profd.model._text import size


def report_profile(found: Profile, as_json: bool, exports: Exports) -> None:
    """It does not raise for a closed pipe or a full disk, so that the job's status is kept."""
    _export(found, exports)
    try:
        if as_json:
            print_json(_document(found, exports))
        else:
            _print(found, exports)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
        if not isinstance(error, BrokenPipeError):
            note(f"Error: the profile cannot be printed: {error.strerror}.")
    with suppress(OSError):
        _print_remarks(found, exports)


def _export(found: Profile, exports: Exports) -> None:
    if found.capture is not None and exports.wanted:
        try:
            with Client() as client:
                death = found.postmortem.id if found.postmortem and not found.interrupted else ""
                result.export(client, found.capture, exports, death)
        except (ProfdError, OSError) as error:
            note(f"Error: no file was written. {error}")


def _print(found: Profile, exports: Exports) -> None:
    if found.capture is not None and found.summary is not None:
        click.echo()
        result.print_heading(found.capture)
        print_summary(found.summary)
    if answered := [each for each in found.goodput if each.activities]:
        print_goodput(answered, with_hosts=False, has_ended=True)
    if found.peak_bytes:
        peak = found.device_peak_bytes
        device = f", and {size(peak)} in tensors on the device" if peak else ""
        whose = ", in the largest process" if found.goodput[1:] else ""
        click.echo(f"\nPeak memory: {size(found.peak_bytes)}{device}{whose}")
    if found.capture is not None and not exports.wanted:
        result.print_next_commands(found.capture)
    for file in exports.files:
        click.echo(f"Wrote {safe(str(file))}")
    if found.postmortem is not None and not found.interrupted:
        click.echo()
        print_diagnosis(found.postmortem)


def _print_remarks(found: Profile, exports: Exports) -> None:
    if found.capture is not None:
        result.print_reasons(found.capture)
        exports.report(quiet=True)
        if exports.status != COMPLETE:
            note(f"The capture is in the store: `profctl export {found.capture.id}` tries again.")
    print_notes(found.goodput, with_hosts=False)
    for text in found.notes:
        note(f"Note: {text}")
    if found.output:
        note("The end of the command's output:")
        for line in found.output.splitlines():
            note(f"  {line}")
    if ending := _ending(found):
        note(ending)


def _ending(found: Profile) -> str:
    status = found.exit_status
    if found.interrupted:
        why = f" {found.problem}" if found.took_steps is not False else " It had taken no step."
        return f"The command was interrupted, and ended with status {status}.{why}".rstrip()
    if not found.started:
        return f"Error: {found.problem}"
    if status and found.took_steps is False:
        return f"Error: the command failed with status {status}, and took no step."
    how = f"failed with status {status}" if status else "ran to its end"
    if found.problem:
        return f"Error: the command {how}, and there are no findings. {found.problem}"
    return f"Error: the command {how}." if status else ""


def _document(found: Profile, exports: Exports) -> dict[str, Any]:
    capture, summary = found.capture, found.summary
    return {
        "id": capture and capture.id,
        "exit_status": found.exit_status,
        "interrupted": found.interrupted,
        "problem": found.problem,
        "verdict": summary and summary.verdict,
        "findings": summary.findings if summary else [],
        "activities": trains_least(found.goodput).activities if found.goodput else [],
        **goodput_json(found.goodput, with_hosts=False),
        "peak_bytes": found.peak_bytes,
        "device_peak_bytes": found.device_peak_bytes,
        "postmortem": found.postmortem and diagnosis_json(found.postmortem),
        "targets": capture.targets if capture else [],
        "files": exports.files,
        "notes": found.notes,
    }
