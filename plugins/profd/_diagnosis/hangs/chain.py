"""Follows a rank's wait through its threads and child processes, to what is at the end."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

from msgspec.structs import replace

from profd._diagnosis import places
from profd._diagnosis.hangs.chain_words import describe
from profd._diagnosis.hangs.explanation import Hang
from profd._diagnosis.hangs.frames import collective_in, may_wait_for_ranks
from profd._diagnosis.hangs.waits import Chain, Family, Node
from profd.model import Process, ProcessStacks

_FOLLOWED, _MAX_LINKS, _MAX_EDGES = 2, 8, 2000


def is_halted(process: Process) -> bool:
    """Whether it has stopped taking steps, or has taken none."""
    return not process.step or process.stalled or process.stale


def with_chains(hang: Hang, ranks: Mapping[int, ProcessStacks]) -> tuple[Hang, list[Chain]]:
    """Go on from the ranks at the root of the hang. With none, from any that waits for no rank."""
    is_alone = len(ranks) == 1 and not hang.waits
    by_end: dict[str, Chain] = {}
    for stacks in (ranks[number] for number in hang.culprits or sorted(ranks) if number in ranks):
        frames = next((thread.frames for thread in stacks.threads if thread.training), ())
        is_for_ranks = collective_in(frames) if is_alone else may_wait_for_ranks(frames)
        is_wanted = len(by_end) < _FOLLOWED and is_halted(stacks.process) and not is_for_ranks
        if is_wanted and (chain := follow(stacks)):
            by_end.setdefault(chain.nodes[-1].place, chain)
    chains = list(by_end.values())
    # The chain's first sentence says where a lone process waits.
    said = [] if is_alone and any(chain.has_wait for chain in chains) else [hang.finding]
    said += (describe(chain, "It" if is_alone else "") for chain in chains)
    return replace(hang, finding=" ".join(filter(None, said))), chains


def follow(stacks: ProcessStacks) -> Chain | None:
    """Of all that the wait leads to, the end that explains the most, by the shortest way."""
    family = Family(stacks)
    if (start := family.leader(stacks.process.pid)) is None or start.is_gone:
        return None
    ends, paths, seen = [], deque([[start]]), set[tuple[Node, Node]]()
    while paths:
        path = paths.popleft()
        is_end = len(path) == _MAX_LINKS or (path[1:] and path[-1].is_idle)
        awaited = [] if is_end else family.awaited(path[-1])
        ends += [[*path, node] for node in awaited if node in path] if awaited else [path]
        # Each link is taken once. Taking each thread once would hide a cycle between two of them.
        fresh = [node for node in awaited if node not in path and (path[-1], node) not in seen]
        seen.update((path[-1], node) for node in fresh)
        paths += ([*path, node] for node in fresh if len(seen) < _MAX_EDGES)
    best = max(map(Chain, ends or [[start]]), key=_weight)
    rivals = {each[-1].place for each in ends if _weight(Chain(each)) == _weight(best)}
    return best._replace(rivals=max(len(rivals) - 1, 0))


def _weight(chain: Chain) -> int:
    end = chain.nodes[-1]
    if end.is_gone:  # one that nothing ties to the wait may have failed long ago, and harmlessly
        return 5 if end.thread.tid in chain.nodes[-2].wait.threads else 3
    if end.is_idle:
        return 0
    if chain.is_cycle:
        return 2
    return 4 if places.own_frames(end.stack) or end.thread.state != "sleeping" else 1
