"""Puts the rules of `profctl watch` into words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from profd.cli._terminal.output import note
from profd.cli._terminal.table import print_table
from profd.model import Process, Role, Rule, Selector, jobs
from profd.model._text import duration, plural, size

RulesByHost = Mapping[str, Sequence[Rule]]


def describe_watch(rule: Rule, processes: Sequence[Process], one_job: bool) -> str:
    """The sentence that announces a new rule, with how many of these processes it covers.

    `one_job` says that a scheduler's flag has already narrowed the rule to one job.
    """
    count = sum(p.role is Role.TRAINER and jobs.matches(p, rule.selector) for p in processes)
    now = f"{plural(count, 'trainer')} now" if count else "nothing there has taken a step yet"
    slow = rule.slow_factor or rule.slow_s
    also = " Recompiles and blocked event loops are reported too." if slow else ""
    if slow and not count:
        also += " A server with no event loop must call `agent.step()` after each request."
    who = "the job" if one_job and rule.selector == Selector() else _describe_selection(rule)
    return f"Watching {who} ({now}) for {_describe_conditions(rule)}.{also}"


def print_rules(rules: RulesByHost, with_hosts: bool) -> None:
    rows = [
        [host] * with_hosts + [r.id, r.origin, _describe_selection(r), _describe_conditions(r)]
        for host in rules
        for r in rules[host]
    ]
    if rows:
        print_table(["Host"] * with_hosts + ["Rule", "Origin", "Of", "Catches"], rows)
    else:
        note("There are no rules. `profctl watch --pid N --detach` leaves one.")


def rules_json(rules: RulesByHost) -> list[dict[str, Any]]:
    return [{"host": host, **msgspec.to_builtins(rule)} for host in rules for rule in rules[host]]


def _describe_selection(rule: Rule) -> str:
    parts = [f"ranks {jobs.format_ranks(rule.ranks)}"] if rule.ranks else []
    parts += [f"pid {', '.join(map(str, rule.pids))}"] if rule.pids else []
    parts += [f"job {', '.join(rule.jobs)}"] if rule.jobs else []
    return " of ".join(parts) or "every job"


def _describe_conditions(rule: Rule) -> str:
    parts = [f"steps over {rule.slow_factor:g}x the median"] if rule.slow_factor else []
    parts += [f"steps over {duration(rule.slow_s * 1e3)}"] if rule.slow_s else []
    parts += [f"hangs of {rule.hang_s:g} s"] if rule.hang_s else []
    parts += [f"memory over {size(rule.memory_bytes)}"] if rule.memory_bytes else []
    parts += [f"memory over {rule.memory_share * 100:g}% of the limit"] if rule.memory_share else []
    text = " and ".join(parts)
    if rule.capture_steps:
        text += f", capturing {plural(rule.capture_steps, 'step')} of a slowdown"
    if rule.max_captures:
        text += f", at most {plural(rule.max_captures, 'time')}"
    return text + (f", {rule.cooldown_s:g} s apart" if rule.cooldown_s else "")
