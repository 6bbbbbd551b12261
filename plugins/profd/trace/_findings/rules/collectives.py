"""The ranks wait for their collectives. The wait of the rank that comes last is their own cost."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import compress

import numpy as np

from profd._diagnosis import libraries
from profd.trace._analysis.account import Account
from profd.trace._analysis.device import kernels
from profd.trace._analysis.operators import named
from profd.trace._analysis.roles import Role
from profd.trace._analysis.slices import ON_CORE, Slice, State, times_of
from profd.trace._analysis.waits import wait_times, waiting_ranks
from profd.trace._findings import known_costs
from profd.trace._findings.rule import Claim, Need, Tier, Wording, rule
from profd.trace._findings.wording import how_to_record, short_name
from profd.trace._queries import distributed_info

_OBJECT_COLLECTIVE = re.compile(r"_object(_list)?$")
_REDUCER = "torch.distributed.ddp.reducer|torch::distributed::reducer"
_EXCHANGE = re.compile(r"SendRecv|all_?to_?all|dispatch|combine", re.IGNORECASE)
_COMMUNICATION = Wording(
    "communication",
    "communication-bound",
    0.75,
    "The job waits for communication.",
    "Communicate less for each sample: use a larger batch, join small collectives into one, drop "
    "needless barriers, or compress gradients. Check the link between ranks.",
)
_EXCHANGES = _COMMUNICATION._replace(
    advice="These exchange activations. Overlap them with compute, as by starting the next batch's "
    "early, balance the shards, or send 16 bits. Check the link between ranks."
)
_INFERENCE = _COMMUNICATION._replace(
    advice="Overlap them with compute, or split the model over fewer devices. Check the link "
    "between ranks."
)


@rule("collectives", Tier.MECHANISM, Need.STACKS)
def object_collectives(account: Account) -> Iterator[Claim]:
    def pickles(each: Slice) -> bool:
        frames = (frame for frame in each.stack if _OBJECT_COLLECTIVE.search(frame.function))
        return libraries.shows(frames, libraries.DISTRIBUTED)

    yield Claim(
        slices=account.select(test=pickles),
        removes=0.95,
        cause="object-collective",
        kind="communication-bound",
        what="Pickling and exchanging the objects take",
        headline="The ranks exchange Python objects, with all_gather_object or the like.",
        advice="Reduce or gather tensors instead, as with all_reduce, and do so less often.",
    )


@rule("collectives", Tier.MECHANISM)
def reduces_each_pass(account: Account) -> Iterator[Claim]:
    rank = account.rank
    forwards, reductions = (
        named(rank, "DistributedDataParallel.forward"),
        named(rank, "c10d::allreduce"),
    )
    in_backward = rank.host.time(rank.host.having(Role.BACKWARD)).find(reductions.start) >= 0
    reducing = np.unique(np.searchsorted(forwards.start, reductions.start[in_backward]))
    if not len(forwards) or (passes := round(account.per_step(len(reducing)))) < 2:
        return
    advice = "Run the forward and the backward of all but the last pass under model.no_sync()."
    if account.mention("no_sync"):
        advice = (
            "Put the forward pass inside `with model.no_sync():` too. DDP decides in forward "
            "whether it will reduce, so no_sync() around backward alone does nothing."
        )
    yield Claim(
        slices=[*account.select(State.RANK), *account.during(_REDUCER, account.select(*ON_CORE))],
        removes=1 - 1 / passes,
        cause="no-sync",
        kind="communication-bound",
        what="Reducing gradients takes",
        headline=f"Gradients are all-reduced {passes} times for each update.",
        advice=advice,
        settings=("no_sync",),
    )


@rule("collectives", Tier.PATTERN)
def communication(account: Account) -> Iterator[Claim]:
    rank, waits, own = account.rank, account.select(State.RANK), 1.0
    if rank.unseen_device:
        waits = list(compress(waits, rank.collective_waits.find(times_of(waits)) >= 0))
    if (ranks := waiting_ranks([rank, *account.peers])) and ranks[0] is rank:
        times, _ = wait_times(ranks)
        own = min(float(times.min(axis=0).mean()) / max(float(times[0].mean()), 1), 1)
    if own * account.share(waits) < account.significant * (4 / 3 if rank.device else 2):
        return
    calls = rank.host.take(rank.host.having(Role.COLLECTIVE))
    if rank.device and rank.device.comm:
        calls = rank.device.calls.take(rank.device.calls.having(Role.COMM_KERNEL))
    name = short_name(kernels.plain_name(rank.longest(calls, calls.duration)[0]))
    evidence = (
        [f"A step has {len(calls) / len(rank.lengths):,.0f}; the largest is {name}."]
        if name
        else []
    )
    wording = known_costs.recognise(account, waits, known_costs.COLLECTIVES) or _COMMUNICATION
    if rank.device and rank.device.comm:
        hidden = 1 - rank.device.exposed.total / rank.device.comm.total
        evidence.append(f"Compute overlaps {hidden:.0%} of their time.")
        if _EXCHANGE.search(name):
            wording = _EXCHANGES
        elif not rank.host.having(Role.BACKWARD, Role.OPTIMIZER).any():
            wording = _INFERENCE
    advice, world = wording.advice, distributed_info(rank.rank.metadata).get("world_size")
    if 1 + len(account.peers) < (world if isinstance(world, int) else 2):
        advice = f"{how_to_record(rank, 'ranks')} first: a straggler would look the same. {advice}"
    yield wording.claim(
        "",
        slices=waits,
        removes=wording.removes * own,
        what="Waiting for collectives takes",
        advice=advice,
        evidence=evidence,
        exact=True,
    )
