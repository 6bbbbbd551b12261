"""Decodes the samples and edges of an agent's run log. What does not fit together is left out."""

from __future__ import annotations

from profd._diagnosis.goodput.account import Page
from profd._diagnosis.incidents.explanation import Evidence
from profd.agent._shared.samples import Edge, Seen, Stack
from profd.daemon._agents.sanitizing import sanitize, sanitize_gauges
from profd.model import Gauge
from profd.v1 import agent_pb2

_MAX_DEPTH = 400
_MAX_NODES = 2000


def page(message: agent_pb2.RunLog, since: int) -> Page:
    until, sent = max(message.until, since), message.samples
    stacks = _stacks(sent)
    samples = sorted(_samples(sent, stacks), key=lambda seen: seen.time)
    columns = (getattr(message.edges, name) for name in Edge._fields)
    edges = sorted(map(Edge, *columns), key=lambda edge: edge.time)
    return Page(
        until=until,
        samples=[seen for seen in samples if since < seen.time <= until],
        edges=[edge for edge in edges if since < edge.time <= until],
        total_wait=message.total_wait,
        saving=frozenset(s[-1][:2] for s, on in zip(stacks[1:], sent.saves, strict=False) if on),
        others_ran_model=message.others_ran_model,
        gauges=sanitize_gauges(Gauge(name=each.name, value=each.value) for each in message.gauges),
    )


def evidence(caught: agent_pb2.Caught) -> Evidence:
    during, usual = (_samples(each, _stacks(each)) for each in (caught.during, caught.usual))
    figures = (caught.steps or 1, caught.total_ns, caught.usual_ns, caught.callback_start)
    return Evidence(during, usual, *figures)


def _stacks(message: agent_pb2.Samples) -> list[Stack]:
    """By node."""
    texts = list(map(sanitize, message.texts))
    found: list[Stack] = [()]
    nodes = zip(message.caller, message.function, message.file, message.line, strict=False)
    for caller, function, file, line in nodes:
        if caller >= len(found) or max(function, file) >= len(texts) or len(found) > _MAX_NODES:
            break
        found.append((*found[caller][: _MAX_DEPTH - 1], (texts[function], texts[file], line)))
    return found


def _samples(message: agent_pb2.Samples, stacks: list[Stack]) -> list[Seen]:
    rows = zip(*(getattr(message, name) for name in Seen._fields), strict=False)
    return [Seen(stacks[node], *rest) for node, *rest in rows if node < len(stacks)]
