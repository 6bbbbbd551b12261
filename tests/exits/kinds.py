"""The kinds of ending, and the moments of a capture at which they come."""

from typing import NamedTuple

from profd.client import Options

ON_ANY_THREAD = (
    *("return", "sys.exit", "exception", "os._exit", "exit", "exit with the GIL", "quick_exit"),
    *("quick_exit with the GIL", "Py_Exit", "native exit", "native exit while the GIL is held"),
    *("native quick_exit", "abort", "SIGSEGV", "SIGTERM", "SIGKILL", "handler in C", "exec"),
    *("atexit os._exit", "atexit exit", "atexit sys.exit", "signal at exit"),
)
ON_THE_MAIN_THREAD = ("ctrl-c", "handler in Python", "signal in the agent")
WAYS = ON_ANY_THREAD + ON_THE_MAIN_THREAD
PLACES = ("loop", "operator", "backward", "scope")
THREADS = {
    ("main", "trainer"): 4,
    ("main", "other thread"): 2,
    ("thread", "trainer"): 1,
    ("daemon", "trainer"): 1,
    ("daemon", "main"): 1,
}
FORKED_IN_THE_CAPTURE = ("fork", "multiprocessing", "subprocess", "c_fork", "c_fork_without_gil")
PROCESSES = {
    "job": 50,
    **dict.fromkeys(FORKED_IN_THE_CAPTURE, 7),
    **{f"captured {maker}": 4 for maker in ("fork", "thread's_fork", "multiprocessing_fork")},
    **{f"captured {maker}": 1 for maker in ("multiprocessing_spawn", "subprocess")},  # slow
}
PHASES = {
    "waiting": {"wait": 10**5},
    "warmup": {"warmup": 10**5},
    "recording": {"until_stopped": True},
    "finishing": {"active_iters": 15},
}


class Kind(NamedTuple):
    way: str
    place: str = "loop"
    trainer: str = "main"
    """The thread that takes the steps."""
    actor: str = "trainer"
    """The thread that ends the process, or forks the child that ends."""
    process: str = "job"


class Moment(NamedTuple):
    recorder: str
    phase: str
    delay_s: float = 0.0
    flags: tuple[str, ...] = ()

    def options(self):
        flags = dict.fromkeys(self.flags, True)
        return Options(recorder=self.recorder, **PHASES[self.phase], **flags)


def is_sound(kind, device):
    """Whether the job has a defined ending, with no agent."""
    if kind.process == "captured thread's_fork" and kind.actor == "main":
        return False  # no Python shuts down there, so the training thread would keep it alive
    on_main = kind.actor == "main" or (kind.trainer, kind.actor) == ("main", "trainer")
    # There, backward runs on a thread of torch's.
    in_torchs_thread = device != "cpu" and kind.place == "backward" and kind.actor == "trainer"
    if in_torchs_thread and (kind.process in FORKED_IN_THE_CAPTURE or kind.way == "Py_Exit"):
        return False
    return kind.way in ON_ANY_THREAD or (on_main and not in_torchs_thread)


def random_kind(rng, device):
    def weighted(weights):
        return rng.choices(list(weights), list(weights.values()))[0]

    while True:
        kind = Kind(rng.choice(WAYS), rng.choice(PLACES), *weighted(THREADS), weighted(PROCESSES))
        if is_sound(kind, device):
            return kind


def random_moment(rng):
    recorder = rng.choice(["kineto", "kineto", "ring"])
    flags = ["stacks", "modules"] + ["shapes", "memory", "inline_finish"] * (recorder == "kineto")
    phase = rng.choice([*PHASES, "recording", "finishing", "finishing"])
    delay_s = rng.random() ** 2 * (0.04 if recorder == "kineto" else 0.005)
    return Moment(recorder, phase, delay_s, tuple(flag for flag in flags if rng.random() < 0.2))
