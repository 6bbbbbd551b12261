"""Parses the daemon's messages into calls. `profd/v1/agent.proto` defines them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from profd.agent._plan.request import parse_request
from profd.agent._watch.slow_steps import Rule

LATER: Message = {}
"""A command's result if a later tick will answer it."""
_MAX_WATCH_S = 600.0

if TYPE_CHECKING:
    from collections.abc import Callable

    from profd.agent._agent import Agent
    from profd.agent._link.link import Message


def parse(message: Message, agent: Agent) -> Callable[[], Message | None] | None:
    """Returns None for an unknown or malformed message, which must not switch the agent off.

    If the call returns a message, that is the answer.
    """
    try:
        match message:
            case {"get_status": _}:
                return agent.get_status
            case {"get_steps": body}:
                return partial(agent.get_steps, int(body.get("first_step", 0)))  # it comes as text
            case {"get_run_log": body}:
                return partial(agent.get_run_log, int(body.get("since", 0)))
            case {"survey": _}:
                return partial(agent.survey, message.get("request_id"))
            case {"get_threads": body}:
                return partial(agent.get_threads, bool(body.get("waits")))
            case {"get_memory": body}:
                seconds = min(max(0.0, float(body.get("seconds", 0))), _MAX_WATCH_S)
                request_id, snapshot = message.get("request_id"), bool(body.get("snapshot"))
                names = [str(name) for name in body.get("names", ())]
                return partial(agent.get_memory, request_id, seconds, snapshot, names)
            case {"set_gauges": body}:
                given = body.get("gauges", ())
                return partial(
                    agent.set_gauges, {str(g["name"]): float(g.get("value", 0)) for g in given}
                )
            case {"watch": body}:
                return partial(agent.set_rules, [_rule(rule) for rule in body.get("rules", ())])
            case {"filed": body}:
                return partial(agent.incident_stored, int(body["number"]))
            case {"arm": body}:
                return partial(agent.arm, parse_request(body))
            case {"follow": body}:
                return partial(agent.record_as_worker, parse_request(body))
            case {"stop": body}:
                return partial(agent.stop, str(body["capture_id"]), bool(body.get("discard")))
            case {"stored": body}:
                return partial(agent.capture_stored, str(body["capture_id"]))
            case {"switch_scopes": body}:
                given = body.get("changes", ())
                changes = [(str(each["pattern"]), bool(each.get("enable"))) for each in given]
                return partial(agent.switch_scopes, changes)
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
        pass
    return None


def _rule(rule: dict[str, Any]) -> Rule:
    limits = [float(rule[name]) if name in rule else None for name in Rule._fields[1:]]
    if not all(limit is None or 0 < limit < 1e9 for limit in limits):
        raise ValueError("a threshold is out of range")
    return Rule(str(rule["id"]), *limits)
