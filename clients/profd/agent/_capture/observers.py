"""All that a capture records in Python, beside the recorder's operators. It fills the span log."""

from __future__ import annotations

from profd.agent._plan.request import Request
from profd.agent._plan.window import Step
from profd.agent._recorders import module_calls, module_spans
from profd.agent._recorders.facts.survey import Survey
from profd.agent._recorders.python_calls import CallTracer
from profd.agent._recorders.recorder import Recorder
from profd.agent._recorders.span_recorder import SpanRecorder
from profd.agent._spans.span_log import SpanLog

_NO_STACKS = "There are no Python stacks: the job is running a Python profiler of its own."


class Observers:
    def __init__(
        self, request: Request, log: SpanLog, recorder: Recorder, notes: list[str]
    ) -> None:
        """What cannot be recorded is said in `notes`."""
        self.log = log
        self.spans = SpanRecorder(request, log, recorder)
        self.survey = Survey()
        self._request = request
        self._notes = notes
        self._tracer: CallTracer | None = None

    def install(self) -> None:
        if self._request.modules:
            observer = module_spans.ModuleSpans(self.log, self.spans)
            if problem := module_calls.observe(self.spans.patches, observer.before):
                self._notes.append(problem)
        if not self._request.is_light:
            self.survey.install(self.spans.patches)
        self.spans.install()
        self._notes += self.spans.notes

    def resume(self) -> None:
        """On the recording thread, like `pause`."""
        self.spans.resume()
        if self._request.stacks and CallTracer.available():
            self._tracer = self._tracer or CallTracer(self.log)
            self._tracer.start()
        elif self._request.stacks and _NO_STACKS not in self._notes:
            self._notes.append(_NO_STACKS)

    def pause(self) -> None:
        self.spans.pause()
        if self._tracer is not None:
            self._tracer.stop()

    def poll(self, tid: int) -> None:
        """On the link thread. `tid` is the recording thread's."""
        if self.spans.active and not self._request.is_light:
            self.survey.measure(tid)
            self.survey.poll()
        self.spans.log_collections()
        self.log.flush_if_full()

    def after_fork(self) -> None:
        self.log.file.close()
        if self._tracer is not None:
            self._tracer.uninstall()

    def finish(self, steps: list[Step], tid: int, started_at: int, counted_steps: bool) -> None:
        """Write what is left. The first step began no earlier than `started_at`."""
        self.log.describe_process(tid)
        for _, write in self.log.dumps:
            write()
        self.spans.log_collections()
        self.log.line("facts", facts=self.survey.finish(counted_steps))
        for step in steps:
            other = {} if step.tid in (0, tid) else {"tid": step.tid}
            start = max(step.start, started_at)
            self.log.line("step", n=step.number, start=start, end=step.end, **other)
        self.log.flush()
