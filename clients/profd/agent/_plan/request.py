"""A capture's options, as the agent needs them."""

from typing import Any, NamedTuple

from profd.agent._plan.window import Plan
from profd.agent._shared.protocol import DEFAULT_DURATION_S, RECORDERS
from profd.agent._spans.scopes import matches


class Request(NamedTuple):
    id: str
    plan: Plan
    warmup_chosen: bool
    timeout_s: float
    first_step_timeout_s: float
    scopes: tuple[str, ...]
    scope_filters: tuple[str, ...]
    activities: tuple[str, ...]
    shapes: bool
    stacks: bool
    memory: bool
    modules: bool
    workers: bool
    max_memory: int | None
    inline_finish: bool
    recorder: str = ""
    """One of `RECORDERS`. Empty means Kineto, with no artifact from the ring."""
    sample_s: float | None = None
    """The time between stack samples, if it is not the usual one."""

    @property
    def is_light(self) -> bool:
        """Whoever asks for the cheapest scopes gets few samples, no facts and no workers."""
        return self.scopes == ("user",)

    @property
    def samples_workers(self) -> bool:
        return self.workers or not self.is_light

    def selects(self, name: str, kind: str) -> bool:
        """Whether a named scope is part of this capture."""
        globs = self.scope_filters
        return kind in (self.scopes or (kind,)) and (
            not globs or any(matches(name, glob) for glob in globs)
        )


def parse_request(arm: dict[str, Any]) -> Request:
    """Read an `Arm` message. The daemon has checked that its options make sense."""
    options = arm.get("options", {})

    def integer(name: str) -> int | None:
        return None if options.get(name) is None else int(options[name])  # 64-bit ints are text

    timed = integer("active_iters") is None and not options.get("until_stopped")
    duration = float(options.get("duration_s", DEFAULT_DURATION_S))
    request = Request(
        id=str(arm["capture_id"]),
        plan=Plan(
            active=integer("active_iters"),
            duration_ns=int(duration * 1e9) if timed else None,
            wait=integer("wait") or 0,
            warmup=integer("warmup") or 0,
            repeat=integer("repeat") or 1,
            start_step=integer("start_step"),
        ),
        warmup_chosen=integer("warmup") is not None,
        timeout_s=float(arm["timeout_s"]),
        first_step_timeout_s=float(arm.get("first_step_timeout_s", arm["timeout_s"])),
        scopes=tuple(options.get("scopes", ())),
        scope_filters=tuple(map(str, options.get("scope_filters", ()))),
        activities=tuple(options.get("activities", ())),
        shapes=bool(options.get("shapes") or options.get("flops")),
        stacks=bool(options.get("stacks")),
        memory=bool(options.get("memory")),
        modules=bool(options.get("modules")),
        workers=bool(options.get("workers")),
        max_memory=integer("max_memory_bytes"),
        inline_finish=bool(options.get("inline_finish")),
        recorder=str(options.get("recorder", "")),
    )
    if not set(request.scopes) <= {"user", "function", "backward"}:
        raise ValueError("an unknown scope")
    if request.recorder not in ("", *RECORDERS):
        raise ValueError("an unknown recorder")
    return request
