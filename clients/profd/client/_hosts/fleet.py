"""The calls of a `Client`, made on the daemons of many hosts at once."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from profd._diagnosis.deaths.order import merged
from profd._diagnosis.history.jobs import joined
from profd.client._channel import credentials
from profd.client._client import Client, as_selector, check_first_step
from profd.client._hosts.capture import FleetCapture
from profd.client._hosts.discovery import Placement
from profd.client._hosts.node import Node
from profd.client._hosts.nodes import Nodes, merge_streams, raise_if_all_failed
from profd.config import Settings, ensure_daemon, load_settings
from profd.model import (
    Capture,
    Incident,
    Invalid,
    NotFound,
    Options,
    Postmortem,
    Process,
    ProcessGoodput,
    ProcessMemory,
    ProcessStacks,
    ProcessSteps,
    ProfdError,
    Rule,
    Run,
    Selector,
    Target,
    check_options,
    check_rule,
    jobs,
)
from profd.model._checks import check_arguments, check_watch_time

T = TypeVar("T")
PerProcess = TypeVar("PerProcess", ProcessGoodput, ProcessStacks, ProcessSteps, ProcessMemory)

_FEWEST_BUCKETS = 48
_ABSENT = (
    "It has ended, is still starting, has no agent, or is on none of the hosts that answered. "
    "Add its host, or leave it out with --ranks."
)


@check_arguments
class Fleet:
    """Asks all hosts at once. A host that fails drops out, and is listed in `failures`.

    A call raises only if every host fails. In results, `host` is the host's name in the placement.
    A pid is accepted only when the placement has one host.

    A fleet does one thing at a time, because each request connects afresh. A capture is `trigger`,
    optionally `watch` and `stop`, and then `collect`.
    """

    def __init__(self, placement: Placement, settings: Settings | None = None) -> None:
        self._settings = settings or load_settings()
        self._settings.require("port", "tls_dir")
        self._placement = placement
        self._nodes = Nodes(placement.hosts, self._settings)
        self._capture = FleetCapture(self._nodes, self._settings)
        if self._settings.uses_tls:
            credentials(self._settings.tls_dir)  # one error for a bad file, not one for each host

    def __enter__(self) -> Fleet:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect. A capture that is running ends by itself, and stays in its hosts' stores."""
        self._nodes.close()

    @property
    def failures(self) -> dict[str, ProfdError]:
        """The hosts that dropped out of the latest request, and why."""
        return {node.name: node.error for node in self._nodes.all if node.error is not None}

    def processes(self, selector: int | Selector | None = None) -> list[Process]:
        """The processes of the placement's job, or on a plain list of hosts, all with an agent.

        With a selector, only those that `trigger` would capture.
        """
        if selector is not None:
            return self._select(selector)[0]
        self._nodes.connect()
        return self._list(Selector())

    def stacks(self, selector: int | Selector | None = None) -> list[ProcessStacks]:
        """What each thread of each rank is running now. A missing rank has no pid."""
        chosen, absent = self._select(selector)
        found = {(p.host, p.pid): ProcessStacks(process=replace(p, stale=True)) for p in chosen}
        found.update(self._ask_about(chosen, Client.stacks))
        missing = [ProcessStacks(process=Process(rank=t.rank, stale=True)) for t in absent]
        return [*found.values(), *missing]

    def steps(
        self, selector: int | Selector | None = None, *, first_step: int = 0
    ) -> list[ProcessSteps]:
        """The last 2,000 steps of each rank, leaving out those before `first_step`."""
        check_first_step(first_step)
        found = self._ask_live_or_ended(selector, partial(Client.steps, first_step=first_step))
        return sorted(found, key=lambda h: (h.process.rank or 0, h.process.host))

    def goodput(self, selector: int | Selector | None = None) -> list[ProcessGoodput]:
        """Where each rank's wall time has gone since its agent started."""
        found = self._ask_live_or_ended(selector, Client.goodput)
        return sorted(found, key=lambda g: (g.process.rank or 0, g.process.host))

    def history(
        self, selector: int | Selector | None = None, *, since: float = 0, buckets: int = 0
    ) -> list[Run]:
        """The runs since a Unix time, with each job's ranks and attempts from all hosts joined."""
        selector = self._checked(selector)
        selector = replace(selector, jobs=selector.jobs or self._placement.jobs)
        who = None if selector == Selector() else selector
        self._nodes.connect()
        count = buckets and max(buckets // len(self._nodes.all), _FEWEST_BUCKETS)
        answers = self._nodes.run(
            lambda n: (n.client.info().host, n.client.history(who, since=since, buckets=count)),
            self._nodes.live,
        )
        # Hosts that share a store each list the others' runs too. The owner's copy is the newest.
        found: dict[str, Run] = {}
        for node, (hostname, runs) in answers.items():
            for run in runs:
                if run.id not in found or (run.host == hostname and run.seen >= found[run.id].seen):
                    found[run.id] = replace(run, host=node.name) if run.host == hostname else run
        return joined(found.values()) if len(answers) > 1 else list(found.values())

    def memory(
        self,
        selector: int | Selector | None = None,
        *,
        duration_s: float | None = None,
        snapshot: bool = False,
    ) -> list[ProcessMemory]:
        """What holds each rank's memory, and what grows. Its loader workers follow each one."""
        check_watch_time(duration_s)
        ask = partial(Client.memory, duration_s=duration_s, snapshot=snapshot)
        return sorted(self._ask_ranks(selector, ask), key=lambda each: each.process.host)

    def incidents(
        self, selector: int | Selector | None = None, *, limit: int = 0
    ) -> list[Incident]:
        """The stored incidents, oldest first. With a `limit`, only that many of the newest."""
        selector = self._checked(selector)
        selector = replace(selector, jobs=selector.jobs or self._placement.jobs)
        who = None if selector == Selector() else selector
        self._nodes.connect()
        answers = self._nodes.run(
            lambda node: (node.client.info().host, node.client.incidents(who, limit=limit)),
            self._nodes.live,
        )
        # Hosts that share a store each list the others' incidents too.
        host_names: dict[Incident, str] = {}
        for node, (hostname, incidents) in answers.items():
            for incident in incidents:
                if incident.host == hostname:
                    host_names[incident] = node.name
                host_names.setdefault(incident, incident.host)
        merged = [replace(incident, host=name) for incident, name in host_names.items()]
        return sorted(merged, key=lambda incident: incident.time)[-max(limit, 0) :]

    def postmortems(
        self, selector: int | Selector | None = None, *, limit: int = 0, id_prefix: str = ""
    ) -> list[Postmortem]:
        """The stored post-mortems, oldest first, with each run's parts from all hosts joined."""
        selector = self._checked(selector)
        self._nodes.connect()
        names = selector.jobs or self._placement.jobs
        wanted = self._postmortems(Selector(), 0, id_prefix) if id_prefix else []
        if id_prefix and not wanted:
            return []
        if wanted:
            names, limit = tuple({d.job for each in wanted for d in each.processes}), 0
        everywhere = Selector(pids=selector.pids, jobs=names if all(names) else ())
        keys = {(d.pid, d.host) for each in wanted for d in each.processes}
        found = [
            postmortem
            for postmortem in merged(self._postmortems(everywhere, limit, ""))
            if not keys or any((d.pid, d.host) in keys for d in postmortem.processes)
            if not selector.ranks or any(d.rank in selector.ranks for d in postmortem.processes)
        ]
        return found[-max(limit, 0) :]

    def add_rule(self, rule: Rule) -> dict[str, Rule]:
        """Add a rule to every daemon. Returns each host's copy, which has an id of its own."""
        rule = self._checked_rule(rule)
        return self._ask_all(lambda client: client.add_rule(rule))

    def follow_rule(
        self, rule: Rule, on_failure: Callable[[str, ProfdError], None] = lambda host, error: None
    ) -> Iterator[Incident]:
        """Apply a rule on every host, and yield its incidents as they happen.

        The rule applies from the return of this call until the fleet is closed or used again.
        `on_failure` is told of each host that drops out during the iteration.
        """
        rule = self._checked_rule(rule)
        self._nodes.connect()
        streams = self._nodes.run(lambda node: node.client.follow_rule(rule), self._nodes.live)
        merged = merge_streams(streams, on_failure)
        return (replace(incident, host=node.name) for node, incident in merged)

    def rules(self) -> dict[str, list[Rule]]:
        """Each host's rules."""
        return self._ask_all(Client.rules)

    def remove_rules(self, rule_ids: Collection[str]) -> dict[str, ProfdError]:
        """Remove each rule from the host that has it. Returns why any id was not removed."""
        wanted = set(rule_ids)
        outcomes: dict[str, ProfdError | None] = {}

        def remove(client: Client) -> None:
            for rule_id in wanted.intersection(rule.id for rule in client.rules()):
                try:
                    client.remove_rule(rule_id)
                    outcomes[rule_id] = None
                except (Invalid, NotFound) as refusal:
                    outcomes[rule_id] = refusal

        self._ask_all(remove)
        for rule_id in wanted - outcomes.keys():
            outcomes[rule_id] = NotFound(
                f"There is no rule {rule_id[:100]!r} {self._where}. "
                "`profctl watch --list` shows them."
            )
        return {i: error for i in rule_ids if (error := outcomes[i]) is not None}

    def trigger(
        self, selector: int | Selector | None = None, options: Options | None = None
    ) -> Capture:
        """Arm every rank for the same steps. The capture has no id until it is collected."""
        check_options(options := options or Options())
        selector = self._checked(selector)
        # The local daemon will store the result, so a failure to start it should come first.
        ensure_daemon(self._settings)
        self._nodes.connect()
        began = time.time()
        chosen, absent = self._choose(self._list(selector), selector)
        return self._capture.arm(chosen, absent, options, time.time() - began)

    def watch(self) -> Iterator[Capture]:
        """The capture now, and after each change until every host has ended or dropped out."""
        return self._capture.watch()

    def stop(self) -> None:
        """End the capture's window on every host, and keep what it has recorded."""
        self._capture.stop()

    def collect(self, progress: Callable[[int, int], None] = lambda done, total: None) -> Capture:
        """Wait for the capture, and move its traces into this host's store as one capture.

        `progress` gets the number of bytes downloaded so far, and the total.
        """
        return self._capture.collect(progress)

    @property
    def _where(self) -> str:
        return "on the hosts that answered" if self.failures else "on these hosts"

    def _client_of(self, host: str) -> Client | None:
        """The latest request's connection to a host, unless that host has dropped out."""
        return next((node.client for node in self._nodes.live if node.name == host), None)

    def _checked(self, selector: int | Selector | None) -> Selector:
        if selector is None or selector == Selector():
            return Selector()
        selector = as_selector(selector)
        if selector.pids and len(self._placement.hosts) > 1:
            raise Invalid("A pid means something on one host only. Use --job or --ranks.")
        return selector

    def _checked_rule(self, rule: Rule) -> Rule:
        """A rule that names no job applies to the placement's job, if the placement has one."""
        check_rule(rule)
        self._checked(rule.selector)
        return replace(rule, jobs=rule.jobs or self._placement.jobs)

    def _select(self, selector: int | Selector | None) -> tuple[list[Process], list[Target]]:
        selector = self._checked(selector)
        self._nodes.connect()
        return self._choose(self._list(selector), selector)

    def _list(self, selector: Selector) -> list[Process]:
        """Applies only the selector's pids, which a host must resolve. `_choose` does the rest."""
        by_pid = Selector(pids=selector.pids) if selector.pids else None
        answers = self._nodes.run(lambda node: node.processes(by_pid), self._nodes.live)
        wanted = set(self._placement.jobs)
        found = (process for processes in answers.values() for process in processes)
        return [process for process in found if not wanted or jobs.is_in_jobs(process, wanted)]

    def _choose(
        self, found: list[Process], selector: Selector
    ) -> tuple[list[Process], list[Target]]:
        """The selected processes, and a failed target for each expected rank that is missing."""
        try:
            if selector.jobs or not selector.pids:
                found = jobs.choose_job(found, selector.jobs or self._placement.jobs, self._where)
            expected = selector.ranks or (() if selector.pids else jobs.expected_ranks(found))
            chosen = jobs.keep_ranks(found, selector, self._where)
        except NotFound as error:
            first_failure = next(iter(self.failures.values()), "")
            raise NotFound(f"{error} {first_failure}".rstrip()) from None
        if selector.ranks and {process.rank for process in chosen} == set(selector.ranks):
            self._nodes.all = self._nodes.live  # the hosts that failed have none of these ranks
        return chosen, jobs.missing_targets(chosen, expected, _ABSENT)

    def _postmortems(self, selector: Selector, limit: int, prefix: str) -> list[Postmortem]:
        who = None if selector == Selector() else selector
        answers = self._nodes.run(
            lambda node: node.postmortems(who, limit, prefix), self._nodes.live
        )
        # Hosts that share a store each list the others' too. The owner's copy has the right times.
        found: dict[str, Postmortem] = {}
        for node, parts in answers.items():
            for part in parts:
                if part.id not in found or part.processes[0].host == node.name:
                    found[part.id] = part
        return list(found.values())

    def _ask_all(self, call: Callable[[Client], T]) -> dict[str, T]:
        self._nodes.connect()
        answers = self._nodes.run(lambda node: call(node.client), self._nodes.live)
        return {node.name: answer for node, answer in answers.items()}

    def _ask_ranks(
        self, selector: int | Selector | None, call: Callable[[Client, Selector], list[PerProcess]]
    ) -> list[PerProcess]:
        if not (found := self._ask_about(self._select(selector)[0], call)):
            raise_if_all_failed([node for node in self._nodes.all if node.error is not None])
        return list(found.values())

    def _ask_live_or_ended(
        self, selector: int | Selector | None, call: Callable[[Client, Selector], list[PerProcess]]
    ) -> list[PerProcess]:
        try:
            return self._ask_ranks(selector, call)
        except NotFound:
            named = self._checked(selector)
            is_named = named.pids or named.jobs or self._placement.jobs
            if not (is_named and (runs := self.history(selector))):
                raise
        attempt = runs[-1].story, runs[-1].attempt
        last = [run for run in runs if (run.story, run.attempt) == attempt]
        processes = [Process(pid=run.pid, host=run.host) for run in last]
        return list(self._ask_about(processes, call).values())

    def _ask_about(
        self, processes: Sequence[Process], call: Callable[[Client, Selector], list[PerProcess]]
    ) -> dict[tuple[str, int], PerProcess]:
        """Ask each host about its own processes. The answers are keyed by host and pid."""
        pids: dict[str, list[int]] = {}
        for process in processes:
            pids.setdefault(process.host, []).append(process.pid)
        found: dict[tuple[str, int], PerProcess] = {}

        def ask(node: Node) -> None:
            for answer in call(node.client, Selector(pids=tuple(pids[node.name]))):
                process = replace(answer.process, host=node.name)
                found[node.name, process.pid] = replace(answer, process=process)

        for future in self._nodes.start(ask, [n for n in self._nodes.live if n.name in pids]):
            future.result()
        return found
