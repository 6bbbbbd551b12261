"""Keeps the job's facts in the flight recorder, for captures of steps that are past."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Any

from profd.agent._process.patches import Patches
from profd.agent._process.pytorch.autograd import in_backward
from profd.agent._recorders.facts.survey import Survey
from profd.agent._recorders.facts.usage import Usage
from profd.agent._recorders.ring.journal import Journal
from profd.agent._shared.stall import stall_threshold_s
from profd.agent._steps.history import History

_FIRST_STEP = 2
_SURVEY_EVERY_S = 300.0
_USAGE_EVERY_S = 2.0
_ANSWER_S = 0.12
"""So long a capture waits for the survey. One that takes longer serves the next capture."""
_GIVE_UP_S = 60.0
_POLL_S = 0.01


class RunningFacts:
    """Unasked, it only reads the settings and the optimizers now and then, as a step ends.

    Module calls and loaders need a probe in the job, so they wait until a capture asks.
    """

    def __init__(self, history: History, journal: Journal) -> None:
        self._history = history
        self._journal = journal
        self._survey: Survey | None = None
        self._patches = Patches()
        self._is_probing = self._has_seen_step = False
        self._began = -_SURVEY_EVERY_S
        self._model_facts: dict[str, Any] = {}
        """From the last survey that has seen as much as it wanted."""
        self._answers: list[tuple[float, Callable[[], None]]] = []
        self._usage: Usage | None = None
        self._usage_due = 0.0

    @property
    def wants_step(self) -> bool:
        return self._survey is not None

    def on_step(self) -> None:
        """On the training thread."""
        if (survey := self._survey) is not None and not in_backward():
            survey.model.on_boundary()
            self._has_seen_step = True

    def ask(self, answer: Callable[[], None], may_probe: bool) -> None:
        """Survey the next step, and call `answer` once the journal has what there is."""
        since, typical = self._history.since_s(), self._history.typical_s()
        is_stepping = since is None or since < stall_threshold_s(typical)  # or it takes no steps
        if may_probe and not self._is_probing:
            self._begin(probe=is_stepping)
        is_near = is_stepping and self._is_probing and (typical or 0) - (since or 0) < _ANSWER_S
        self._answers.append((monotonic() + (_ANSWER_S if is_near else 0), answer))

    def stop(self) -> None:
        """Take the probes out. A capture does so before it puts in its own."""
        self._survey, self._is_probing, self._has_seen_step = None, False, False
        self._patches.undo()

    def tick(self, tid: int, is_capturing: bool) -> float:
        """`tid` is the training thread's. Returns the seconds until it is next due."""
        now = monotonic()
        if not is_capturing:  # a capture adds its own
            self._history.cpu.add(tid)
        is_stale = now - self._began > _SURVEY_EVERY_S and self._history.count >= _FIRST_STEP
        if is_stale and not is_capturing:
            self._begin(probe=False)
        is_done = False
        if (survey := self._survey) is not None:
            survey.poll()
            is_done = survey.model.done if self._is_probing else self._has_seen_step
        is_asked = bool(self._answers) and (is_done or now >= self._answers[0][0])
        is_done |= is_asked and survey is not None and survey.model.has_no_steps
        if is_asked or now >= self._usage_due:
            self._note_usage(tid)
        if is_done or is_asked:
            self._note_facts(survey or Survey(), is_done)
        if is_done or (self._is_probing and now - self._began > _GIVE_UP_S):
            self.stop()
        while is_asked and self._answers:
            self._answers.pop()[1]()
        return _POLL_S if self._answers else float("inf")

    def _begin(self, probe: bool) -> None:
        self.stop()
        survey, self._began, self._is_probing = Survey(), monotonic(), probe
        if probe:
            survey.model.has_no_steps = not self._history.count
            survey.install(self._patches)
        self._survey = survey

    def _note_facts(self, survey: Survey, is_done: bool) -> None:
        survey.note_history(self._history)
        facts = survey.finish(counted_steps=True)
        if is_done:
            self._model_facts = survey.of_the_model
        elif not facts["calls"]:
            facts.update(self._model_facts)
        self._journal.note_facts(facts)

    def _note_usage(self, tid: int) -> None:
        self._usage_due = monotonic() + _USAGE_EVERY_S
        if self._usage is None:
            self._usage = Usage(tid)
        elif changes := self._usage.lap(tid):
            self._journal.note_usage(changes)
