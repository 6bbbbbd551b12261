from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from profd.cli._args.hosts import fleet_from, host_options
from profd.cli._args.options import (
    COUNT,
    DURATION,
    NAMES,
    json_option,
    parsed,
    selector_from,
    selector_options,
)
from profd.cli._render.hosts import describe_failure, failures_json, failures_of, note_failures
from profd.cli._render.incidents import print_incident
from profd.cli._render.rules import describe_watch, print_rules, rules_json
from profd.cli._render.settings import warn_of_mistakes
from profd.cli._terminal.output import PARTIAL, note, print_json
from profd.client import Client
from profd.client._diagnose.local import locate_hang
from profd.client._diagnose.rules import DEFAULT_HANG_S, DEFAULT_SLOW_FACTOR, outdated_rules_advice
from profd.config import parse_memory, parse_slow
from profd.model import Invalid, NotFound, ProfdError, Rule, Selector, check_rule

if TYPE_CHECKING:
    from profd.client.fleet import Fleet


@click.command("watch")
@selector_options
@host_options
@click.option(
    "--slow",
    type=parsed(parse_slow),
    metavar="3x|TIME",
    help="Report a step that takes this multiple of the median, or this long.",
)
@click.option("--hang", "hang_s", help="Report a hang when no step ends for this long.", **DURATION)
@click.option(
    "--memory",
    type=parsed(parse_memory),
    metavar="90%|SIZE",
    help="Report what grows, once a process has this share of its limit, or this much.",
)
@click.option("--capture", "capture_steps", help="Capture N steps when a slowdown lasts.", **COUNT)
@click.option(
    "--cooldown", "cooldown_s", help="Minimum time between automatic captures [10m].", **DURATION
)
@click.option("--max-captures", help="Maximum automatic captures for each job [3].", **COUNT)
@click.option("--detach", is_flag=True, help="Leave the rule in the daemon, print its id and exit.")
@click.option("--list", "listing", is_flag=True, help="List the rules.")
@click.option(
    "--remove",
    help="Remove the rules with these comma-separated ids. Repeatable.",
    **{**NAMES, "metavar": "ID"},
)
@json_option
def command(
    detach: bool, listing: bool, remove: tuple[str, ...], as_json: bool, **flags: Any
) -> None:
    """Catch slow steps, hangs, leaks and deaths as they happen, each with the code that caused it.

    Without --slow, --hang or --memory, the rule is --slow 3x --hang 60s. Without --pid, --job or
    --ranks, it applies to every job on the host. A rule with --slow also catches torch.compile's
    recompiles, and code that blocks an asyncio event loop. Incidents are also stored: see
    `profctl incidents`.

    \b
    Example:
      profctl watch --pid 1234 --slow 3x
      profctl watch --pid 1234 --slow 2x --capture 5 --hang 5m --detach
      profctl watch --hosts 'node[01-04]' --job bert
    """
    one_job = bool(flags["slurm_job"] or flags["k8s_selector"])
    fleet = fleet_from(flags)
    if listing or remove:
        if detach or any(value not in (None, ()) for value in flags.values()):
            raise Invalid(
                "--list and --remove deal with existing rules. Leave the other flags out."
            )
        with fleet or Client() as source:
            if isinstance(source, Client):
                _manage_local(source, remove, listing, as_json)
            elif _manage_hosts(source, remove, listing, as_json):
                raise SystemExit(PARTIAL)
        return
    check_rule(rule := _rule_from(selector_from(flags), flags))
    with fleet or Client() as source:
        # First, because another request to a fleet would end the streams of its watch.
        processes = source.processes(rule.selector if rule.pids else None)
        announcement = describe_watch(rule, processes, one_job)
        (_detach if detach else _follow)(source, rule, announcement, as_json)
        if failures_of(fleet):
            raise SystemExit(PARTIAL)


def _rule_from(who: Selector, flags: dict[str, Any]) -> Rule:
    slow, memory = flags.pop("slow"), flags.pop("memory")
    flags["memory_bytes"], flags["memory_share"] = memory or (None, None)
    if slow is None and flags["hang_s"] is None and memory is None:
        slow, flags["hang_s"] = (DEFAULT_SLOW_FACTOR, None), DEFAULT_HANG_S
    factor, seconds = slow or (None, None)
    return Rule(
        pids=who.pids, jobs=who.jobs, ranks=who.ranks, slow_factor=factor, slow_s=seconds, **flags
    )


def _detach(source: Client | Fleet, rule: Rule, announcement: str, as_json: bool) -> None:
    document: object
    if isinstance(source, Client):
        document = rule = source.add_rule(rule)
        ids, removal = rule.id, f"`profctl watch --remove {rule.id}`"
    else:
        added = source.add_rule(rule)
        note_failures(failures_of(source))
        by_host = {host: [each] for host, each in added.items()}
        document = {"rules": rules_json(by_host), **failures_json(source)}
        ids = ",".join(each.id for each in added.values())
        removal = "`profctl watch --remove` with these ids and the same hosts"
    if as_json:
        print_json(document)
    else:
        click.echo(ids)
    note(f"{announcement} `profctl incidents` shows what it catches, and {removal} ends it.")


def _follow(source: Client | Fleet, rule: Rule, announcement: str, as_json: bool) -> None:
    if isinstance(source, Client):
        incidents = source.follow_rule(rule)
    else:
        incidents = source.follow_rule(rule, lambda *failure: note(describe_failure(*failure)))
        note_failures(failures_of(source))
    with suppress(KeyboardInterrupt):
        note(f"{announcement} Ctrl-C ends this.")
        for incident in incidents:
            if as_json:
                print_json(incident, indent=None)
            else:
                location = locate_hang(source, incident)
                print_incident(incident, location, with_host=not isinstance(source, Client))
        note("The watch is over: its processes have ended, or its rule was removed.")


def _manage_local(client: Client, remove: tuple[str, ...], listing: bool, as_json: bool) -> None:
    warn_of_mistakes(client.settings)
    refusals = []
    for rule_id in remove:
        try:
            client.remove_rule(rule_id)
            note(f"Removed rule {rule_id}.")
        except (Invalid, NotFound) as refusal:
            refusals.append(refusal)
    _raise_as_one(refusals)
    if as_json:
        print_json({"rules": client.rules()})
    elif listing:
        print_rules({"": client.rules()}, with_hosts=False)
    if listing and (advice := outdated_rules_advice(client)):
        note(advice)


def _manage_hosts(fleet: Fleet, remove: tuple[str, ...], listing: bool, as_json: bool) -> bool:
    """Returns whether any host was missing."""
    refusals = fleet.remove_rules(remove) if remove else {}
    note_failures(failures := failures_of(fleet))
    removed = [rule_id for rule_id in dict.fromkeys(remove) if rule_id not in refusals]
    for rule_id in removed:
        note(f"Removed rule {rule_id}.")
    if not (failures and removed):
        _raise_as_one(list(refusals.values()))
    for refusal in refusals.values():  # the missing hosts probably have these rules
        note(str(refusal))
    if as_json or listing:
        rules = fleet.rules()
        note_failures({h: error for h, error in failures_of(fleet).items() if h not in failures})
        failures.update(failures_of(fleet))
        if as_json:
            print_json({"rules": rules_json(rules), "failures": failures})
        else:
            print_rules(rules, with_hosts=True)
    return bool(failures)


def _raise_as_one(errors: Sequence[ProfdError]) -> None:
    if errors:
        raise type(errors[0])(" ".join(map(str, errors)))
