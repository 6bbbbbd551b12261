"""Gives each stack sample of a step its kind, from the other samples and from earlier steps.

A stack alone cannot tell an evaluation from a frozen teacher's forward pass. What tells them apart
is that the teacher runs in every step, and the evaluation makes a few steps long.
"""

from collections import Counter
from itertools import groupby
from typing import NamedTuple

from profd._diagnosis.goodput import evidence, kinds
from profd._diagnosis.goodput.evidence import FORWARD, LOADER, UPDATE, Evidence, Frame
from profd._diagnosis.goodput.kinds import INFERENCE, OTHER, ROLLOUT, TRAINING

_MAX_REMEMBERED = 1000
_FAR_STEPS, _FAR_NS = 3, 50_000_000
_ORDINARY_WEIGHT = 4
"""Where batches vary in size, a line of every step may spend most of its time in long ones."""
_STRETCH_SAMPLES = 3
_LATE_SAMPLE_NS = 400_000_000
_ASIDE = (INFERENCE, ROLLOUT, kinds.EVALUATION, kinds.CHECKPOINT, kinds.LOGGING)


class Sample(NamedTuple):
    step: int
    time: int
    weight: int
    """The nanoseconds that it stands for."""
    until: int
    """When those end."""
    no_grad: bool
    evidence: Evidence
    step_ns: int = 0
    """The length of its step, if that was long and may have no edges in the log."""
    hidden: bool = False
    """Whether the device was busy meanwhile."""


class Label(NamedTuple):
    kind: str
    """A kind of activity, or LOADER for a wait whose exact length the step history has."""
    place: Frame
    sample: Sample


class _Site(NamedTuple):
    balance: int = 0
    """Its weighted time in ordinary steps, minus its time in long ones."""
    last_step: int = -1
    kind: str = ""
    """What it was last found to be."""


def is_far_longer(length: float, typical: int) -> bool:
    return bool(typical) and length > _FAR_STEPS * typical + _FAR_NS


class Labeller:
    def __init__(self, attached: bool) -> None:
        self.attached = attached
        self._saving: set[tuple[str, str]] = set()
        self._has_loader = False
        self.saw_update = False
        self.model_ran = False
        self._sites: dict[tuple[int, bool], _Site] = {}
        """Also by grad mode, since one line may serve to train and to evaluate."""
        self._loop: set[tuple[str, str]] = set()
        """The job's functions that training runs in."""

    def note(self, saving: frozenset[tuple[str, str]], model_ran: bool, has_loader: bool) -> None:
        """A server may run its model on other threads only, and has then finished starting."""
        if len(self._saving) < _MAX_REMEMBERED:
            self._saving |= saving
        self.model_ran, self._has_loader = self.model_ran or model_ran, has_loader

    def label(self, samples: list[Sample], length: int, typical: int, long: bool) -> list[Label]:
        """`samples` are of one step, which has lasted `length` ns. `typical` is 0 if unknown."""
        found = [self._first_kind(sample, long) for sample in samples]
        if len(samples) > 1:
            self._find_inference(samples, found, typical, long)
            self._spread(samples, found)
            self._fill_gaps(samples, found)
        for at, sample in enumerate(samples if long else ()):
            if found[at] in ("", LOADER) and not self._is_usual(sample):
                found[at] = self._known_kind(sample) or found[at]
        self._find_rollouts(samples, found)
        far = is_far_longer(length, typical)
        if long:
            self._drop_glimpses(samples, found, far)
        stalled = _stalled_sites(samples, found, typical) if far else set()
        labels, model_ran = [], self.model_ran
        for sample, kind in zip(samples, found, strict=True):
            model_ran = model_ran or sample.evidence.sign in (FORWARD, UPDATE)
            loading = kind == kinds.CHECKPOINT and not model_ran  # such as a cache of the data
            starting = loading or kind in ("", LOADER, kinds.LOGGING)
            if starting and not sample.step:
                kind = kinds.UNSTARTED if model_ran else kinds.STARTUP
                kind = OTHER if self.attached else kind
            elif kind in ("", TRAINING) and sample.evidence.site in stalled:
                kind = OTHER
            elif not kind:
                kind = OTHER if far and not self._is_usual(sample) else TRAINING
            is_model = kind in (INFERENCE, ROLLOUT)
            place = self._inference_place(sample) if is_model else sample.evidence.place
            labels.append(Label(kind, place, sample))
        return labels

    def learn(self, labels: list[Label], long: bool) -> None:
        if len(self._sites) + len(self._loop) > _MAX_REMEMBERED:
            self._sites.clear()
            self._loop.clear()
        for kind, _, sample in labels:
            sign, site = sample.evidence.sign, sample.evidence.site
            self.saw_update = self.saw_update or sign == UPDATE
            self.model_ran = self.model_ran or sign in (FORWARD, UPDATE)
            if sample.step:
                change = -1 if long or kind in (INFERENCE, ROLLOUT) else _ORDINARY_WEIGHT
                balance = self._site(sample).balance + change * sample.weight
                self._sites[site, sample.no_grad] = _Site(balance, sample.step, kind)
            if sign == UPDATE or (kind == TRAINING and sign == FORWARD and not long):
                self._loop.update(frame[:2] for frame in sample.evidence.callers)

    def _first_kind(self, sample: Sample, long: bool) -> str:
        """What a sample shows by itself. Empty if that is nothing."""
        sign = sample.evidence.sign
        if sign in kinds.KINDS:
            return sign
        if sign == UPDATE:
            return TRAINING
        if self._is_rollout(sample):
            return ROLLOUT
        if not sample.step:  # a model's weights are also made with gradients off
            if sign in (FORWARD, LOADER) and sample.no_grad:
                return INFERENCE
            return kinds.FIRST_PASS if sign == FORWARD else sign
        if sample.no_grad and long and not self._is_usual(sample):
            return INFERENCE
        for frame in reversed(self._outside_loop(sample)):
            named = evidence.named_kind(frame[0])
            if named == kinds.EVALUATION and (sample.no_grad or long):
                return INFERENCE
            if named == kinds.INPUT and self._has_loader:  # it may be counted already
                continue
            if named not in ("", kinds.EVALUATION, ROLLOUT) and not sign:
                return named
        return TRAINING if sign == FORWARD else sign

    def _is_rollout(self, sample: Sample) -> bool:
        """Even if every step has one. A function with an evaluation's name may generate too."""
        if not sample.no_grad or sample.evidence.sign == LOADER:
            return False
        names = {evidence.named_kind(frame[0]) for frame in self._outside_loop(sample)}
        shown = sample.evidence.generates or ROLLOUT in names or self._site(sample).kind == ROLLOUT
        return shown and not self._has_evaluations_name(sample)

    def _has_evaluations_name(self, sample: Sample) -> bool:
        callers = self._outside_loop(sample) if self._loop else sample.evidence.callers
        return any(evidence.named_kind(frame[0]) == kinds.EVALUATION for frame in callers)

    def _find_rollouts(self, samples: list[Sample], found: list[str]) -> None:
        """The model's own passes in a rollout look like an evaluation's."""
        rollouts = [s for s, kind in zip(samples, found, strict=True) if kind == ROLLOUT]
        owners = {self._owner(sample) for sample in rollouts}
        for at, sample in enumerate(samples if rollouts else ()):
            is_beside = found[at] == INFERENCE and self._owner(sample) in (*owners, ())
            if is_beside and not self._has_evaluations_name(sample):
                found[at] = ROLLOUT

    def _owner(self, sample: Sample) -> tuple[str, ...]:
        """The outermost function that training does not run in."""
        return next((frame[:2] for frame in self._outside_loop(sample)), ())

    def _find_inference(
        self, samples: list[Sample], found: list[str], typical: int, long: bool
    ) -> None:
        """Finds forward passes that ordinary steps do not have, though none shows it alone."""
        at_site: dict[tuple[int, bool], list[int]] = {}
        for at, sample in enumerate(samples):
            if sample.step and found[at] == TRAINING and sample.evidence.sign == FORWARD:
                at_site.setdefault((sample.evidence.site, sample.no_grad), []).append(at)
        for group in at_site.values():
            first, last = samples[group[0]], samples[group[-1]]
            between = samples[group[0] : group[-1]]
            if len(group) < 2 or any(sample.evidence.sign == UPDATE for sample in between):
                continue
            if first.no_grad:  # being this long, it would have been sampled in the last step too
                inference = first.step > max(self._site(first).last_step + 1, 1) and not long
            else:  # the job has left gradients on
                unusual = len(group) >= _STRETCH_SAMPLES and not self._is_usual(first)
                step = max(typical, sum(s.weight for s in samples if s.evidence.sign == UPDATE))
                inference = unusual and long and last.time - first.time > 2 * step
            for at in group if inference else ():
                found[at] = INFERENCE

    def _spread(self, samples: list[Sample], found: list[str]) -> None:
        """The rest of a function that evaluates, saves or logs belongs to that activity too."""
        votes: dict[tuple[str, str], Counter[str]] = {}
        for sample, kind in zip(samples, found, strict=True):
            if kind in _ASIDE and (outside := self._outside_loop(sample)):
                votes.setdefault(outside[-1][:2], Counter())[kind] += sample.weight
        total = sum(sample.weight for sample in samples)
        for at, sample in enumerate(samples if votes else ()):
            owners = [votes[f[:2]] for f in self._outside_loop(sample) if f[:2] in votes]
            if owners and found[at] in ("", LOADER):
                [(kind, ns)] = owners[-1].most_common(1)
                if kind != kinds.LOGGING or ns > total / 4:  # any function may log a line
                    found[at] = kind

    def _fill_gaps(self, samples: list[Sample], found: list[str]) -> None:
        """An evaluation that has no function of its own still owns the waits for its batches.

        Those are between its forward passes, or before the first. After the last, a wait is more
        likely for training's next batch, so it must be at a line that the evaluation has used.
        """
        at, sites = 0, set()
        for is_gap, run in groupby(list(found), lambda kind: kind in ("", LOADER)):
            start, at = at, at + len(list(run))
            follows = start > 0 and found[start - 1] == INFERENCE
            precedes = found[at : at + 1] == [INFERENCE]
            for each in range(start, at) if is_gap else ():
                site = samples[each].evidence.site
                first_wait = found[each] == LOADER and not self._is_usual(samples[each])
                if site in sites or (precedes and (follows or first_wait)):
                    found[each] = INFERENCE
                    sites.add(site)

    def _drop_glimpses(self, samples: list[Sample], found: list[str], far: bool) -> None:
        """A sample or two with gradients off may be of a teacher, or of averaging the weights."""
        seen = [at for at, kind in enumerate(found) if kind == INFERENCE and samples[at].step]
        if len(seen) < _STRETCH_SAMPLES:
            share = sum(samples[at].weight for at in seen) / sum(s.weight for s in samples)
            for at in seen:
                is_new = self._site(samples[at]).last_step < 0
                if is_new or share < 0.2 or not (far or samples[at].evidence.sign):
                    found[at] = TRAINING

    def _known_kind(self, sample: Sample) -> str:
        """What earlier steps, or the code of its function, say of a sample that shows nothing."""
        if (kind := self._site(sample).kind) in (INFERENCE, kinds.CHECKPOINT):
            return kind
        saves = any(frame[:2] in self._saving for frame in self._outside_loop(sample)[-1:])
        return kinds.CHECKPOINT if saves and not sample.evidence.sign else ""

    def _inference_place(self, sample: Sample) -> Frame:
        outside = self._outside_loop(sample)
        named = [frame for frame in outside if evidence.named_kind(frame[0]) == kinds.EVALUATION]
        return (named or outside or sample.evidence.callers[-1:] or [sample.evidence.place])[0]

    def _outside_loop(self, sample: Sample) -> list[Frame]:
        """The sample's frames in functions that training does not run in, once those are known."""
        if not self._loop:
            return []
        return [frame for frame in sample.evidence.callers if frame[:2] not in self._loop]

    def _site(self, sample: Sample) -> _Site:
        return self._sites.get((sample.evidence.site, sample.no_grad)) or _Site()

    def _is_usual(self, sample: Sample) -> bool:
        return self._site(sample).balance > 0


def _stalled_sites(samples: list[Sample], found: list[str], typical: int) -> set[int]:
    """The lines where the step's own work took far too long. A larger batch slows both passes."""
    by_sign: Counter[str] = Counter()
    by_site: Counter[int] = Counter()
    work = [sample for sample, kind in zip(samples, found, strict=True) if kind in ("", TRAINING)]
    for sample in work:
        by_sign[sample.evidence.sign] += sample.weight
        by_site[sample.evidence.site] += sample.weight
    total = by_site.total()
    too_little = len(work) < _STRETCH_SAMPLES and total < _LATE_SAMPLE_NS
    if too_little or min(by_sign[FORWARD], by_sign[UPDATE]) >= total / 10:
        return set()
    return {site for site, ns in by_site.items() if is_far_longer(ns, typical) and ns > total / 4}
