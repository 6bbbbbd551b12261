from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from profd.cli._args import completion
from profd.cli._args.hosts import fleet_from, host_options
from profd.cli._args.options import json_option, selector_from, selector_options
from profd.cli._args.page import output_option, say_written, write_markdown
from profd.cli._render.hosts import failures_json, finish
from profd.cli._render.postmortems import diagnosis_json, print_diagnosis, print_list
from profd.cli._terminal.output import note, print_json
from profd.client import Client, DeathDiagnosis, diagnose_death, diagnose_dumps
from profd.model import Death, Invalid, NotFound, Postmortem, Selector, check_selector
from profd.model._records import ID_OR_LAST

if TYPE_CHECKING:
    from profd.client.fleet import Fleet

_LISTED = 20


@click.command("postmortem")
@click.argument("source", metavar="[ID|DIR]", required=False, shell_complete=completion.folders)
@selector_options
@host_options
@click.option("--stacks", is_flag=True, help="Show the last stack of every thread.")
@output_option("Also write the answer as Markdown (.md).", ".md")
@json_option
def command(
    source: str | None, stacks: bool, page: Path | None, as_json: bool, **flags: Any
) -> None:
    """Explain why a job ended: which rank failed first, how, and where.

    The daemon keeps a post-mortem of each process with an agent that ends abnormally. With no
    argument, this lists them. With --pid or --job, it shows the newest, and ID may be "last". DIR
    holds the dumps that torch's flight recorder of collectives wrote for a hung job.

    \b
    Example:
      profctl postmortem --pid 1234
      profctl postmortem --hosts 'node[01-04]' --job bert
      profctl postmortem ~/.cache/torch
    """
    one_job = bool(flags["slurm_job"] or flags["k8s_selector"])
    selector, fleet = selector_from(flags), fleet_from(flags)
    if selector != Selector():
        check_selector(selector)
    is_dumps = source is not None and os.path.exists(source)
    if source is not None and not (is_dumps or ID_OR_LAST.fullmatch(source)):
        raise _not_found(source)
    if source is not None and (selector != Selector() or (is_dumps and fleet is not None)):
        raise Invalid(f"{source[:100]!r} already says what to explain. Leave the other flags out.")
    if source is not None and is_dumps:
        diagnosis = diagnose_dumps(source)
        print_json(diagnosis_json(diagnosis)) if as_json else print_diagnosis(diagnosis)
        _write(diagnosis, page, as_json)
        return
    with fleet or Client() as daemons:
        if source is None and selector == Selector() and not one_job:
            if page is not None:
                raise Invalid(
                    "-o needs one post-mortem. Name it with its id, `last`, --pid or --job."
                )
            _list(daemons.postmortems(limit=0 if as_json else _LISTED + 1), fleet, as_json)
        else:
            *earlier, newest = _find(daemons, source, selector)
            diagnosis = diagnose_death(newest)
            if as_json:
                ids = {"earlier": [postmortem.id for postmortem in earlier]}
                print_json({**diagnosis_json(diagnosis), **ids, **failures_json(fleet)})
            else:
                print_diagnosis(diagnosis, earlier, whole_stacks=stacks)
                if isinstance(daemons, Client):
                    _point_to_incidents(daemons, diagnosis.processes[0])
            _write(diagnosis, page, as_json)
    finish(fleet)


def _write(diagnosis: DeathDiagnosis, page: Path | None, quiet: bool) -> None:
    if page is not None:
        from profd.plugins.builtin._markdown.postmortem import of_postmortem

        write_markdown(of_postmortem(diagnosis), page)
        say_written(page, quiet)


def _point_to_incidents(client: Client, death: Death) -> None:
    found = client.incidents(death.pid, limit=1) if death.pid else []
    if found and death.started <= found[0].time <= death.ended:
        click.echo(f"A watch had reported it before: profctl incidents --pid {death.pid}")


def _not_found(source: str) -> NotFound:
    return NotFound(
        f"There is no post-mortem or folder {source[:200]!r}. `profctl postmortem` lists the "
        "post-mortems."
    )


def _list(found: list[Postmortem], fleet: Fleet | None, as_json: bool) -> None:
    if as_json:
        documents = [diagnosis_json(diagnose_death(postmortem)) for postmortem in found]
        print_json({"postmortems": documents, **failures_json(fleet)})
    elif found:
        print_list([diagnose_death(postmortem) for postmortem in found[-_LISTED:]])
        if len(found) > _LISTED:
            note(f"These are the newest {_LISTED}. --json lists all.")
    else:
        note("There are no post-mortems: no process with an agent has ended abnormally.")


def _find(daemons: Client | Fleet, wanted: str | None, selector: Selector) -> list[Postmortem]:
    """The post-mortem to show, after the earlier ones that the selector also matches."""
    if wanted not in (None, "last"):
        found = daemons.postmortems(id_prefix=wanted or "")
        if len(found) > 1:
            raise Invalid(f"{wanted!r} is the start of {len(found)} ids. Type more of it.")
        if not found:
            raise _not_found(wanted or "")
        return found
    who = None if selector == Selector() else selector
    if found := daemons.postmortems(who, limit=1 if wanted else _LISTED):
        return found
    living = daemons.processes() if selector.pids or selector.jobs else []
    if any(p.pid in selector.pids or p.job in selector.jobs for p in living):
        raise NotFound("It is still running. If it is hung, `profctl stacks` shows where.")
    raise NotFound(
        "There is no such post-mortem. A clean exit leaves none, and nor does a process that had "
        "no agent, or that ended while no daemon was running. `profctl postmortem` lists them."
    )
