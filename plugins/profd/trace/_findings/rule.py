"""What a rule is: a pure function from an account to claims. Each lives in a file of `rules/`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

from profd.model.summary import VerdictKind
from profd.trace._analysis.account import Account
from profd.trace._analysis.slices import Slice
from profd.trace._model import Frame


@dataclass(frozen=True, kw_only=True, eq=False)
class Claim:
    """A cause, and the time that it explains. The engine decides whether it is a finding."""

    cause: str
    kind: VerdictKind
    headline: str
    advice: str
    slices: Sequence[Slice] = ()
    removes: float = 0.9
    """The share of the slices' time that the remedy removes. Zero marks work that is needed."""
    what: str = "That takes"
    """Begins the sentence that says how long the slices take."""
    evidence: Sequence[str] = ()
    place: Frame | None = None
    """Where the time is spent, if that is not the slices' heaviest line."""
    settings: Sequence[str] = ()
    """The remedy goes on the line that names one of these, unless `place` is the job's own."""
    rank: int | None = None
    exact: bool = False
    """Whether the trace shows the time by itself, so that it needs no stack samples."""
    on_machine: bool = False
    """Whether the cause lies outside the job's code, and so has no line."""

    saves: float | None = None
    """Nanoseconds of the mean step. A rule sets it only for a cost that is not its slices' time,
    and then takes those from no other rule."""
    step: float | None = None
    """The mean step that `saves` is part of, if it is not the window's."""
    period: float | None = None
    """Set if the cost comes in only one of so many steps."""
    urgent: bool = False
    """Whether it matters however little it adds to the mean step, as a server's tail does."""
    is_new: bool = False
    """Whether the job has lately been without it. It then comes first."""
    is_limit: bool = False
    """Whether no other finding is known to save more."""
    doubtful: bool = False
    """Whether the capture is too short to settle it. It is then mentioned, and is no finding."""
    refine: Callable[[Claim], Claim | None] | None = None
    """Joins it to another rule's finding which explains it, or gives None for one that does not."""

    def after(self, lead: Claim) -> Claim:
        """This claim, with the words of one that it explains before its own."""
        return replace(
            self,
            headline=f"{lead.headline} {self.headline}",
            advice=f"{lead.advice} {self.advice}".strip(),
            evidence=(*lead.evidence, *self.evidence),
        )


class Wording(NamedTuple):
    """The words of a claim. `{}` stands for the name of its function."""

    cause: str
    kind: VerdictKind
    removes: float
    headline: str
    advice: str
    settings: tuple[str, ...] = ()

    def claim(self, name: str, **fields: Any) -> Claim:
        words = {"headline": self.headline.format(name), "advice": self.advice.format(name)}
        return Claim(**{**self._asdict(), "what": f"{name} takes", **words, **fields})


class Tier(IntEnum):
    """The more specific a cause, the sooner it may explain the time."""

    MECHANISM = auto()
    """The trace shows why the time is lost, as in a wait or a mode."""
    PATTERN = auto()
    """Operators or library calls of a known kind."""
    FUNCTION = auto()
    """Any function that takes long."""
    MODEL = auto()
    """What slows all of the model."""
    JOB = auto()
    """What other findings may be the cause of, such as a late rank."""


class Need(Enum):
    """What a rule reads, or the kind of job that it is for."""

    OPERATORS = "operators"
    STACKS = "stacks"
    STATES = "the threads' states"
    FACTS = "the job's settings"
    DEVICE = "a device"
    IDLE_TIME = "a device's idle time"
    NO_DEVICE = "no device"
    RANKS = "several ranks"

    def is_met(self, account: Account) -> bool:
        rank = account.rank
        return bool(
            {
                Need.OPERATORS: len(account.operators) and not rank.is_blind,
                Need.STACKS: account.has_stacks,
                Need.STATES: any(rank.sample_states),
                Need.FACTS: account.facts.threads or account.facts.compilations,
                Need.DEVICE: rank.device,
                Need.IDLE_TIME: rank.knows_idle,
                Need.NO_DEVICE: not (rank.device or rank.unseen_device),
                Need.RANKS: account.peers,
            }[self]
        )


KINDS_OF_JOB = (Need.DEVICE, Need.IDLE_TIME, Need.NO_DEVICE, Need.RANKS)
"""Without one of these a rule does not apply. Without another need, it could not be checked."""

Check = Callable[[Account], Iterable[Claim]]


class Rule(NamedTuple):
    check: Check
    topic: str
    """How the list of what was checked names it."""
    tier: Tier
    needs: tuple[Need, ...]


def rule(topic: str, tier: Tier, *needs: Need) -> Callable[[Check], Rule]:
    return lambda check: Rule(check, topic, tier, needs)
