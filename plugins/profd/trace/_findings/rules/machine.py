"""The process loses time to the machine. That slows every line alike, and hides no other cause."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from profd.model.summary import VerdictKind
from profd.trace._analysis.account import Account
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.slices import ON_CORE, Slice, State, total, totals
from profd.trace._analysis.thresholds import DOMINANT, SIGNIFICANT
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import share_text

_MIN_UNSCHEDULED = 0.25
_MIN_FAULTS_PER_S = 30_000
_MIN_SECONDS = 0.2
# Other processes come and go, so not all of their load in a short window will last.
_LASTING_SHARE = 0.8


@rule("cores and quota", Tier.MODEL, Need.FACTS)
def cores(account: Account) -> Iterator[Claim]:
    facts, usage = account.facts, account.facts.usage
    if usage.seconds < _MIN_SECONDS or not usage.cores:
        return
    slices = _on_core(account)
    running, lost = total(slices), _waited(slices, usage.unscheduled_share)
    who = "The pool's threads wait" if account.rank.has_pool else "The training thread waits"
    waited = f"{who} for a core for {share_text(account, lost)}."
    claim = partial(Claim, slices=slices, kind=_kind_of_work(account), on_machine=True)
    usable = min(usage.cores, usage.quota or usage.cores)
    ranks = max(facts.local_ranks, 1 + len(_neighbours(account)))
    if facts.threads > 1 and facts.threads * ranks > 1.5 * usable:
        # What the threads compute would take this long on the right number of them.
        right = max(int(usable / ranks), 1)
        useful = usage.rate(usage.user_s) / right * account.step
        yield claim(
            cause="too-many-threads",
            kind="overhead-bound",
            headline=f"torch runs {facts.threads} intra-op threads on {usable:g} usable "
            f"core{'' if usable == 1 else 's'}, and they fight over them.",
            advice=f"Call torch.set_num_threads({right}), or set OMP_NUM_THREADS={right}.",
            saves=min(max(running - 0.7 * useful, lost), 0.9 * running),
            settings=("set_num_threads",),
            evidence=[
                waited,
                f"The process switches threads {usage.rate(usage.switches):,.0f} times a second, "
                f"and spends {usage.kernel_share:.0%} of its CPU time in the kernel.",
            ],
        )
    elif usage.rate(usage.throttled_s) >= _MIN_UNSCHEDULED / 2:
        yield claim(
            cause="cpu-quota",
            headline=f"The job is throttled by its CPU quota of {usage.quota:g} cores.",
            advice="Raise the container's CPU limit, or use fewer threads and workers.",
            saves=max(lost, running * min(usage.rate(usage.throttled_s) / usage.cores, 1)),
            evidence=[f"Its cgroup was throttled for {usage.throttled_s:.2f} s.", waited],
        )
    elif usage.unscheduled_share >= _MIN_UNSCHEDULED:
        yield from _contention(account, claim, lost, waited)


def _on_core(account: Account) -> list[Slice]:
    return [each for each in account.slices if each.on_host and each.state in ON_CORE]


def _waited(slices: Sequence[Slice], share: float) -> float:
    """Time that the queue hides makes the host late too, but only while the device idles."""
    return min(share * sum(each.ns for each in slices), total(slices))


def _kind_of_work(account: Account) -> VerdictKind:
    """The machine has no kind of its own. It slows whatever the job is bound by."""
    by_state = totals((each.state, each.exposed_ns) for each in _on_core(account))
    large = by_state.get(State.ARITHMETIC, 0) + by_state.get(State.MEMORY, 0)
    return "compute-bound" if large >= by_state.get(State.CALLS, 0) else "overhead-bound"


def _neighbours(account: Account) -> list[RankTime]:
    return [peer for peer in account.peers if peer.rank.host == account.rank.rank.host]


def _contention(
    account: Account, claim: partial[Claim], lost: float, waited: str
) -> Iterator[Claim]:
    usage, rank = account.facts.usage, account.rank
    # A thread that got its core sooner would then only wait longer for its producer.
    producers = [State.THREAD, State.GIL]
    if any(each.num_workers for each in account.facts.loaders):
        producers.append(State.INPUT)
    waits = (
        total(each for each in account.slices if each.state in producers)
        >= SIGNIFICANT * account.step
    )
    lost *= _LASTING_SHARE * (0.5 if waits else 1)
    busy = max(usage.cores - usage.rate(usage.idle_s), 0)
    own = usage.rate(usage.user_s + usage.system_s)
    helpers = own - usage.rate(usage.running_s)
    peers = [peer.facts.usage for peer in _neighbours(account)]
    family = sum(peer.rate(peer.user_s + peer.system_s) for peer in peers if usage.cores > 1)
    foreign = busy - own - family - rank.busy_workers * (1 - usage.unscheduled_share)
    if foreign >= max(helpers, min(usage.rate(usage.runnable_s), 1) / 2):
        yield claim(
            cause="busy-cores",
            headline="Other processes compete for the job's CPU cores.",
            advice="Find them with top, and stop them or pin them to other cores (taskset). "
            "Or widen the job's own CPU affinity.",
            saves=lost,
            evidence=[waited, f"Other processes use {foreign:.1f} of its {usage.cores} cores."],
        )
    # If the threads that fill the cores all do the job's work, fewer would do no more.
    elif not (peers or (rank.has_pool and helpers < _MIN_UNSCHEDULED)):
        yield claim(
            cause="too-many-threads",
            kind="overhead-bound",
            headline="The job has more busy threads and workers than cores.",
            advice="Give it more cores, or use fewer threads and workers.",
            saves=0.6 * lost,
            evidence=[waited, f"Its other threads use {helpers:.1f} of its {usage.cores} cores."],
            refine=lambda other: other,  # what keeps those threads busy is the better answer
        )


@rule("page faults", Tier.JOB, Need.FACTS)
def page_faults(account: Account) -> Iterator[Claim]:
    usage = account.facts.usage
    faults = usage.rate(usage.minor_faults + usage.major_faults)
    if usage.seconds < _MIN_SECONDS or usage.kernel_share < DOMINANT or faults < _MIN_FAULTS_PER_S:
        return
    running = _on_core(account)
    likely = [each for each in running if each.state is State.MEMORY]
    likely = likely if 3 * total(likely) >= usage.kernel_share * total(running) else running
    claim = Claim(
        cause="page-faults",
        kind="overhead-bound",
        headline="The job allocates large tensors afresh in every step, and pays page faults.",
        advice="Allocate large buffers once and reuse them (out=, in-place operators). Or keep "
        "freed memory: preload jemalloc or tcmalloc, or raise MALLOC_MMAP_THRESHOLD_ and "
        "MALLOC_TRIM_THRESHOLD_.",
        slices=likely,
        saves=0.85 * usage.kernel_share * total(running),
        evidence=[
            f"A step takes {faults * account.step / 1e9:,.0f} page faults, and the process spends "
            f"{usage.kernel_share:.0%} of its CPU time in the kernel."
        ],
    )

    def refine(other: Claim) -> Claim | None:
        """The faults are why that code is slow."""
        if total({*other.slices} & {*likely}) < DOMINANT * total(likely):
            return None
        evidence, advice = (*other.evidence, *claim.evidence), f"{other.advice} {claim.advice}"
        return replace(other, evidence=evidence, advice=advice)

    yield replace(claim, refine=refine)
