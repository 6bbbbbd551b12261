"""Copies the agents' files into the store, reads them back, and gives each target its result."""

from __future__ import annotations

import asyncio
import os

from profd.agent._shared import reasons
from profd.daemon._bus import Bus
from profd.daemon._captures import facts
from profd.daemon._captures.run import NO_REASON, Reason, Run, Slot
from profd.daemon._store.checker import Checker
from profd.daemon._store.store import SUMMARY, Store
from profd.model import Options, ProfdError, State, Target
from profd.model._records import is_past
from profd.model.readback import CheckedTarget

_MAX_PARALLEL_COPIES = 4
_NOTHING_RECORDED = {"steps": 0, "events": 0, "first_step": None, "last_step": None}


class ResultWriter:
    def __init__(self, store: Store, checker: Checker) -> None:
        self._store = store
        self._checker = checker
        self._copies = asyncio.Semaphore(_MAX_PARALLEL_COPIES)

    async def write(self, run: Run) -> None:
        """Store each target's files as they arrive. Returns once every target's state is final."""
        await asyncio.gather(*(self._copy(run, slot) for slot in run.slots.values()))
        if not run.cancelled and run.snapshot().artifacts:
            await self._check(run)
        for slot in run.slots.values() if run.cancelled else ():
            run.update(slot, NO_REASON, state=State.CANCELLED, artifacts=(), **_NOTHING_RECORDED)

    async def _copy(self, run: Run, slot: Slot) -> None:
        pid = slot.target.pid
        delivered = await slot.delivery
        files = [(kind, pid, file) for kind, file in delivered]
        if (drained := await slot.drained if slot.drained else None) is not None:
            if delivered:
                files.append(("ring", pid, drained))
            else:
                os.close(drained)
        if delivered:
            files += [("spans", worker, file) for worker, file in slot.worker_files.items()]
            slot.worker_files = {}
        artifacts = []
        try:
            known = await facts.artifact(slot, self._store.folder(run.id)) if delivered else None
            if known is not None:
                files.append(("facts", pid, known))
            async with self._copies:
                for index, (kind, writer, file) in enumerate(files):
                    name = f"{pid}-{index}.{kind}.zst"
                    add = asyncio.to_thread(self._store.add, run.id, name, kind, writer, file)
                    artifacts.append(await add)
            if delivered:
                slot.stored = True
                run.update(slot, artifacts=tuple(artifacts))
        except OSError as error:
            self._fail_to_store(run, slot, error)
        finally:
            slot.close_worker_files()
            for _, _, file in files:
                os.close(file)

    def _fail_to_store(self, run: Run, slot: Slot, error: OSError) -> None:
        slot.stored = False
        text = f"The trace could not be put in {self._store.root}: {error.strerror}. " + (
            "Make room with `profctl rm`."
            if is_past(run.options)  # the job has no trace to keep
            else "The job keeps it for an hour: make room, then run `profctl daemon stop` and "
            "`profctl daemon start`."
        )
        run.update(slot, Reason(reasons.STORE_FAILED, text), state=State.FAILED, artifacts=())

    async def _check(self, run: Run) -> None:
        slots = list(run.slots.values())
        try:
            await asyncio.to_thread(self._store.save, run.snapshot())
            checked = await self._checker.check(self._store.folder(run.id))
            await asyncio.to_thread(self._store.write, run.id, SUMMARY, [bytes(checked.summary)])
            results = checked.targets
        except OSError as error:
            for slot in slots:
                if slot.target.state is State.STORING:
                    self._fail_to_store(run, slot, error)
            return
        except ProfdError as error:
            results = (CheckedTarget(problem=str(error)),) * len(slots)
        for slot, result in zip(slots, results, strict=True):
            if slot.target.state is State.STORING:
                state, reason = _final_state(slot.target, result, run.options)
                notes = _notes(slot.target, result, reason)
                # Without the function scope there are no operators, by the user's own choice.
                operators = result.operator_steps if run.options.scopes != ("user",) else 0
                slot.open_operators = result.open_operators
                counts = {"events": result.events, "operator_steps": operators}
                run.update(slot, reason, state=state, notes=notes, **counts)


async def evict(store: Store, bus: Bus) -> None:
    """Remove the oldest captures until the store fits its limits."""
    for evicted in await asyncio.to_thread(store.evict):
        bus.publish("capture.removed", capture_id=evicted, detail="The store was full.")


def _final_state(target: Target, found: CheckedTarget, options: Options) -> tuple[State, Reason]:
    """What the stored files hold overrides what the agent reported about them."""
    if found.problem:
        text = f"The trace cannot be read: {found.problem.rstrip('.')}. Try again."
        return State.FAILED, Reason(reasons.UNREADABLE, text)
    if not found.events and not is_past(options):  # past steps still have lengths and samples
        narrowed = options.scopes or options.scope_filters
        hint = "Widen --scopes or --scope-filter." if narrowed else "Try again while it is working."
        text = f"No operator or scope ran on the recorded thread. {target.reason or hint}"
        return State.FAILED, Reason(reasons.NO_EVENTS, text)
    if found.steps != target.steps:
        text = f"The trace holds {found.steps} of {target.steps} steps."
        return State.PARTIAL, Reason(reasons.TRACE_INCOMPLETE, text)
    if found.cut_short:
        text = "Events are missing: the trace is cut short. Is the job's disk full?"
        return State.PARTIAL, Reason(reasons.TRACE_INCOMPLETE, text)
    if target.reason_code or target.reason:  # an agent sends one only if the trace is partial
        return State.PARTIAL, Reason(target.reason_code or reasons.UNKNOWN, target.reason)
    if found.overwritten:
        text = (
            f"The ring had already reused some records, so only {found.operator_steps} of the "
            f"{found.steps} steps have their operators. Ask for fewer steps."
        )
        return State.PARTIAL, Reason(reasons.NOT_HELD, text)
    if found.missing_device:
        return State.PARTIAL, Reason(reasons.NO_KERNELS, _no_kernels_text(found.missing_device))
    if target.start_step not in (None, target.first_step):
        text = (
            f"It was late: it began at step {target.first_step}, and not at {target.start_step} "
            "as agreed. Try again, or choose a later step with --start-step."
        )
        return State.PARTIAL, Reason(reasons.LATE_START, text)
    return State.COMPLETE, NO_REASON


def _notes(target: Target, found: CheckedTarget, reason: Reason) -> tuple[str, ...]:
    """The agent's notes, and whatever else was found that the reason does not say."""
    others = (*found.warnings, _no_kernels_text(found.missing_device))
    return (*target.notes, *(text for text in others if text and text != reason.text))


def _no_kernels_text(runtime: str) -> str:
    """Why the trace may lack the events of this runtime's device. Empty if it lacks none."""
    if not runtime:
        return ""
    if runtime == "cuda":
        name = "CUDA"
        causes = (
            "another tool holds CUPTI (stop Nsight, or try `dcgmi profile --pause`); CUPTI lacks "
            "permission, or its library is missing or mismatched (check LD_LIBRARY_PATH); CUPTI "
            "was torn down (unset TEARDOWN_CUPTI and PROFD_CUPTI_TEARDOWN)"
        )
    else:
        name = "ROCm" if runtime in ("rocm", "hip") else runtime
        causes = (
            "another GPU profiler is tracing the job (stop it); torch cannot load the GPU's "
            "tracing library"
        )
    return (
        f"The job uses {name}, but the trace has no kernels, copies or memsets. Likely causes: "
        f"these steps launched none (capture more); {causes}; the job first ran torch.profiler "
        "for the CPU only (restart it without that). To see the profiler's own error, run "
        "torch.profiler in the job's environment. For the host alone, use --activities cpu."
    )
