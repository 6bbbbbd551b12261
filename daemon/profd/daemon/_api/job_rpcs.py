"""The RPCs that need no capture: those about processes, rules, incidents and post-mortems."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from msgspec.structs import replace

from profd import host
from profd._diagnosis.deaths.order import describe_end
from profd.config import Settings
from profd.daemon._agents import goodput, queries
from profd.daemon._agents.registry import Agent, Registry
from profd.daemon._agents.selection import Selection, select
from profd.daemon._api import callers
from profd.daemon._api.rpc import Context, grpc_errors
from profd.daemon._deaths.deaths import Deaths
from profd.daemon._history.keeper import Keeper
from profd.daemon._memory import asking
from profd.daemon._watch.watching import IncidentRouter
from profd.model import (
    NoAgent,
    NotFound,
    Process,
    ProcessGoodput,
    ProcessStacks,
    ProcessSteps,
    Rule,
    Selector,
    check_patterns,
    check_rule,
    jobs,
    wire,
)
from profd.model._checks import check_watch_time
from profd.v1 import daemon_pb2 as pb

_ANSWER_TIMEOUT_S = 5.0


class JobRpcs:
    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        router: IncidentRouter,
        deaths: Deaths,
        keeper: Keeper,
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._router = router
        self._deaths = deaths
        self._keeper = keeper

    async def ListProcesses(
        self, request: pb.ListProcessesRequest, context: Context
    ) -> pb.ListProcessesResponse:
        async with grpc_errors(context):
            if request.HasField("selector"):
                agents, _ = await self._select(request.selector)
                processes = [agent.process for agent in agents]
            else:
                processes = await self._registry.processes()
            return pb.ListProcessesResponse(processes=wire.fields(processes))

    async def SwitchScopes(
        self, request: pb.SwitchScopesRequest, context: Context
    ) -> pb.SwitchScopesResponse:
        async def switch(agent: Agent) -> pb.ProcessScopes:
            body = {"changes": request.changes}
            answer = await agent.connection.ask(_ANSWER_TIMEOUT_S, switch_scopes=body)
            if answer is None:
                raise NoAgent(f"The agent of process {agent.pid} is not answering. Is it stopped?")
            return pb.ProcessScopes(pid=agent.pid, scopes=answer.scopes.scopes)

        async with grpc_errors(context):
            check_patterns("--enable or --disable", tuple(c.pattern for c in request.changes))
            agents, _ = await self._select(request.selector)
            return pb.SwitchScopesResponse(processes=await asyncio.gather(*map(switch, agents)))

    async def GetSteps(
        self, request: pb.GetStepsRequest, context: Context
    ) -> AsyncIterator[pb.GetStepsResponse]:
        async with grpc_errors(context):
            agents, ended = await self._live_or_ended(request.selector)
            for _, last in ended:
                kept = tuple(step for step in last.steps if step.step >= request.first_step)
                yield pb.GetStepsResponse(steps=wire.fields(replace(last, steps=kept)))
            for agent in agents:
                steps = await queries.steps(agent, request.first_step)
                yield pb.GetStepsResponse(steps=wire.fields(steps))

    async def GetGoodput(
        self, request: pb.GetGoodputRequest, context: Context
    ) -> AsyncIterator[pb.GetGoodputResponse]:
        async with grpc_errors(context):
            agents, ended = await self._live_or_ended(request.selector)
            live = await asyncio.gather(*map(goodput.ask, agents))
            for found in (*live, *(last for last, _ in ended)):
                yield pb.GetGoodputResponse(goodput=wire.fields(found))

    async def GetHistory(
        self, request: pb.GetHistoryRequest, context: Context
    ) -> AsyncIterator[pb.GetHistoryResponse]:
        async with grpc_errors(context):
            selector, count = wire.value(request.selector, Selector), min(request.buckets, 2000)
            asked = request.since, request.until, count, request.lines
            for run in await self._keeper.history(selector, *asked):
                yield pb.GetHistoryResponse(run=wire.fields(run))

    async def GetMemory(
        self, request: pb.GetMemoryRequest, context: Context
    ) -> AsyncIterator[pb.GetMemoryResponse]:
        async with grpc_errors(context):
            seconds = request.duration_s if request.HasField("duration_s") else asking.DEFAULT_S
            check_watch_time(seconds)
            agents, _ = await self._select(request.selector)
            workers = self._router.workers
            asked = (asking.explain(each, workers, seconds, request.snapshot) for each in agents)
            for found in await asyncio.gather(*asked):
                for each in found:
                    yield pb.GetMemoryResponse(memory=wire.fields(each))

    async def GetStacks(
        self, request: pb.GetStacksRequest, context: Context
    ) -> AsyncIterator[pb.GetStacksResponse]:
        async with grpc_errors(context):
            agents, absent = await self._select(request.selector)
            found = await asyncio.gather(*map(self._deaths.stacks, agents))
            found += [ProcessStacks(process=Process(rank=t.rank, stale=True)) for t in absent]
            for stacks in found:
                yield pb.GetStacksResponse(stacks=wire.fields(stacks))

    async def AddRule(self, request: pb.AddRuleRequest, context: Context) -> pb.AddRuleResponse:
        async with grpc_errors(context):
            rule = await self._validate(wire.value(request.rule, Rule))
            added = await self._router.rules.add(rule, "detached", callers.name(context))
            return pb.AddRuleResponse(rule=wire.fields(added))

    async def FollowRule(
        self, request: pb.FollowRuleRequest, context: Context
    ) -> AsyncIterator[pb.FollowRuleResponse]:
        async with grpc_errors(context):
            rules, requested = self._router.rules, wire.value(request.rule, Rule)
            rule = await rules.add(await self._validate(requested), "stream", callers.name(context))
            try:
                incidents = self._router.follow(rule.id)
                yield pb.FollowRuleResponse(rule=wire.fields(rule))
                async for incident in incidents:
                    yield pb.FollowRuleResponse(incident=wire.fields(incident))
            finally:
                with suppress(NotFound):
                    await rules.remove(rule.id)

    async def ListRules(
        self, request: pb.ListRulesRequest, context: Context
    ) -> pb.ListRulesResponse:
        return pb.ListRulesResponse(rules=wire.fields(self._router.rules.all()))

    async def RemoveRule(
        self, request: pb.RemoveRuleRequest, context: Context
    ) -> pb.RemoveRuleResponse:
        async with grpc_errors(context):
            await self._router.rules.remove(request.id)
            return pb.RemoveRuleResponse()

    async def ListIncidents(
        self, request: pb.ListIncidentsRequest, context: Context
    ) -> AsyncIterator[pb.ListIncidentsResponse]:
        async with grpc_errors(context):
            # Reconnecting agents may hold incidents from before the daemon restarted.
            await self._registry.wait_for_reconnects()
            selector = wire.value(request.selector, Selector)
            for incident in await self._router.incidents(selector, request.limit):
                yield pb.ListIncidentsResponse(incident=wire.fields(incident))

    async def ListPostmortems(
        self, request: pb.ListPostmortemsRequest, context: Context
    ) -> AsyncIterator[pb.ListPostmortemsResponse]:
        async with grpc_errors(context):
            selector = wire.value(request.selector, Selector)
            for found in await self._deaths.postmortems(selector, request.limit, request.id):
                yield pb.ListPostmortemsResponse(postmortem=wire.fields(found))

    async def _validate(self, rule: Rule) -> Rule:
        """Check a rule. It may name a job that starts later, but each pid must have an agent."""
        check_rule(rule)
        if rule.pids:
            await self._select(pb.Selector(**wire.fields(rule.selector)))
        return rule

    async def _live_or_ended(
        self, selector: pb.Selector
    ) -> tuple[list[Agent], list[tuple[ProcessGoodput, ProcessSteps]]]:
        requested = wire.value(selector, Selector)
        if pids := self._keeper.pids_of(requested):
            selector = pb.Selector(pids=pids)
        try:
            return (await self._select(selector)).agents, []
        except NotFound:
            is_named = requested.jobs or requested.pids
            if not is_named or any(map(host.is_alive, requested.pids)):
                raise
            if not (ended := await self._keeper.last_figures(requested)):
                raise
            return [], ended

    async def _select(self, selector: pb.Selector) -> Selection:
        requested = wire.value(selector, Selector)
        try:
            return await select(self._registry, requested, self._settings.directory)
        except NotFound as error:
            raise await self._pointing_to_postmortem(requested) or error from None

    async def _pointing_to_postmortem(self, selector: Selector) -> NotFound | None:
        """The error for a pid, or a whole job, that has died."""
        living = [agent.process for agent in self._registry.agents.values()]
        if dead := [pid for pid in selector.pids if not host.is_alive(pid)]:
            wanted = Selector(pids=(dead[0],))
        elif selector.jobs and not any(jobs.is_in_jobs(each, selector.jobs) for each in living):
            wanted = Selector(jobs=selector.jobs)
        else:
            return None
        for found in await self._deaths.postmortems(wanted, 1, ""):
            own = next((death for death in found.processes if death.pid in wanted.pids), None)
            what = f"Process {dead[0]}" if dead else f"The job {selector.jobs[0][:100]!r}"
            how = f": it {describe_end(own)[:300].rstrip('.')}" if own else ""
            flag = f"--pid {dead[0]}" if dead else found.id
            return NotFound(f"{what} has ended{how}. `profctl postmortem {flag}` says more.")
        return None
