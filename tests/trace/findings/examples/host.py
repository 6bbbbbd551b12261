"""Causes in the Python of the job, its threads and its machine."""

from tests.support.sampled_scenes import BUSY, FETCH, LAYER, MAIN, TORCH, own
from tests.support.scenes import LOADER
from tests.support.sources import PID, ns
from tests.trace.findings.examples import CPU, example, mentions, steps_of

LIB = "/usr/lib/python3.11"


def cost(miss):
    """Beside 9 ms of passes. It is more than the queue could hide if the step did not wait."""
    return 500 if miss else 20_000


@example("slow-sample", "decode", "num_workers > 0 and persistent_workers=True")
def loader(miss, device):
    def step(made, _):
        made.sample(cost(miss), [MAIN, *FETCH, own("decode")], "python")
        made.run(LOADER, cost(miss), "user_annotation").passes()

    return steps_of(step, device)


@example("gc", "tidy", "gc.freeze()")
def collections(miss, device):
    def step(made, _):
        made.sample(cost(miss), [MAIN, own("tidy")], "python")
        made.run("garbage collection", cost(miss), "gc").passes()

    return steps_of(step, device)


@example("gil", "poll")
def gil(miss, device):
    def step(made, _):
        made.sample(cost(miss), [own("poll")], "python", tid=PID + 1)
        made.call("step", cost(miss), "gil").passes()

    return steps_of(step, device)


@example("slow-prefetch", "produce")
def other_thread(miss, device):
    def step(made, _):
        made.sample(cost(miss), [own("produce")], "", tid=PID + 1)
        made.sample(cost(miss), [MAIN, ["Queue.get", f"{LIB}/queue.py", 1]], "lock")
        made.wait(cost(miss)).passes()

    return steps_of(step, device)


@example("event-loop", "handle", "off the event loop", CPU)
def stalled_requests(miss, device):
    """A loop on another thread is held for 200 ms, or many times for 20 ms."""
    loop = [["_run_once", f"{LIB}/asyncio/base_events.py", 1]]

    def step(made, number):
        blocked = number % 4 < 2 if miss else 10 <= number < 32
        stack = [["Handle._run", f"{LIB}/asyncio/events.py", 1], own("handle")]
        waiting = [["select", f"{LIB}/selectors.py", 1]]
        made.sample(9000, loop + (stack if blocked else waiting), tid=PID + 1).passes()

    return steps_of(step, device, 40)


COMPILER = ["_compile", f"{TORCH}/_dynamo/convert_frame.py", 1]


@example("recompiles", "step", "is compiling")
def compiling(miss, device):
    """Importing the compiler runs the same file, and compiles nothing."""

    def step(made, _):
        frames = [["<module>", *COMPILER[1:]]] if miss else [COMPILER]
        made.sample(20_000, [MAIN, own("step"), *frames], "python").wait(20_000).passes()

    return steps_of(step, device)


@example(None, "prepare", "This is start-up")
def importing(miss, device):
    """In the near miss, the job is itself a library's top level, as under `python -m`."""
    top = ["<module>", f"{TORCH}/_dynamo/config.py", 1]
    frames = [top, own("prepare")] if miss else [MAIN, own("prepare"), top]
    return steps_of(lambda j, _: j.sample(20_000, frames, "python").wait(20_000).passes(), device)


@example("recompiles", "smooth", "keeps recompiling", CPU)
def recompiles(miss, device):
    """The window has no compilation. They came each second until now, or ended long ago."""
    starts = [-1e6 * (n + 30 * miss) for n in (3, 2, 1)]
    compiled = {"function": "smooth", "file": "/job/train.py", "line": 4, "reason": "size"}
    compilations = [{**compiled, "start": ns(at), "end": ns(at + 5e5)} for at in starts]
    history = {"last_step": 9000, "duration_us": [9000] * 5000}
    return steps_of(lambda j, _: j.passes(), device).noting(
        compilations=compilations, history=history
    )


@example("graph-breaks", "step", "fullgraph", CPU)
def graph_breaks(miss, device):
    def step(made, _):
        for _ in range(1 if miss else 8):
            made.sample(
                2000, [MAIN, own("step"), ["_fn", f"{TORCH}/_dynamo/eval_frame.py", 1]], "python"
            )
            made.wait(2000).run("Torch-Compiled Region: 0/0", 20)
        made.passes()

    return steps_of(step, device).noting(graph_breaks=["Data-dependent branching"])


@example("anomaly-mode", "configure", "set_detect_anomaly")
def anomaly_mode(miss, device):
    def step(made, _):
        made.sample(20_000, [MAIN, LAYER, ["format_stack", f"{LIB}/traceback.py", 1]], "python")
        made.wait(20_000).passes()

    return steps_of(step, device).noting(anomaly_mode=not miss, code=mentions("set_detect_anomaly"))


@example("tracer", "configure", "tracemalloc.stop()")
def tracer(miss, device):
    made = steps_of(lambda j, _: j.call("tokenize", cost(miss)).passes(), device)
    return made.noting(tracer="tracemalloc", code=mentions("tracemalloc"))


@example("checkpoint", "snapshot", "Save less often")
def known_calls(miss, device):
    frames = [MAIN, own("snapshot"), ["save", f"{TORCH}/serialization.py", 1]]
    return steps_of(
        lambda j, _: j.sample(cost(miss), frames, "io").wait(cost(miss)).passes(), device
    )


@example("blocking-call", "upload", "background thread")
def functions(miss, device):
    return steps_of(lambda j, _: j.call("upload", cost(miss), "sleep").passes(), device)


@example("python-code", None, "--stacks")
def unnamed_code(miss, device):
    made = steps_of(lambda j, _: j.wait(cost(miss)).passes(), device)
    made.lines.clear()
    return made


@example("periodic", "score", "less often", CPU)
def slow_steps(miss, device):
    """Two steps run layers for long. In the near miss, they are the layers of every step."""

    def step(made, number):
        if number in (20, 60):
            made.compute(
                "aten::mm", 1000, [MAIN, LAYER] if miss else [MAIN, own("score")], times=110
            )
        made.sample(30_000, [MAIN, LAYER]).run("aten::mm", 30_000)

    return steps_of(step, device, 80)


@example("evaluation", "score", "eval_steps", CPU)
def rare_costs(miss, device):
    """In the near miss, it no longer runs."""
    evaluation = {"kind": "evaluation", "seconds": 300, "where": "score (/job/train.py:3)"}
    activities = [{**evaluation, "stretches": 3, "last_end_s": 800 if miss else 100}]
    return steps_of(lambda j, _: j.passes(), device).noting(
        goodput={"wall_s": 900, "activities": activities}
    )


@example("growing", "remember", "accumulates", CPU)
def growth(miss, device):
    """A machine can slow down by a factor of two with nothing to show for it."""
    first = 16_000 if miss else 4000
    history = [first + (29_000 - first) * n // 100 for n in range(100)]
    made = steps_of(lambda j, _: j.call("remember", 20_000).passes(), device)
    return made.noting(history={"last_step": 200, "duration_us": history})


@example("busy-cores", None, "taskset", CPU)
def cores(miss, device):
    usage = {**BUSY, "runnable_s": 0.1 if miss else 1}
    return steps_of(lambda j, _: j.passes(), device).noting(usage=usage)


@example("page-faults", "main", "reuse", CPU)
def page_faults(miss, device):
    usage = {
        "seconds": 2,
        "cores": 2,
        "user_s": 1,
        "system_s": 1,
        "minor_faults": 100 if miss else 1e6,
    }
    return steps_of(lambda j, _: j.passes(), device).noting(usage=usage)


@example("memory-growth", None, "profctl memory")
def memory_growth(miss, device):
    """In the near miss, a cache has filled."""
    sizes = [(min(n, 20) if miss else n) << 23 for n in range(40)]
    curve = {"age_s": list(range(40, 0, -1)), "step": list(range(1, 4000, 100)), "own_bytes": sizes}
    return steps_of(lambda j, _: j.passes(), device).noting(memory_curve=curve)


@example("blocking-call", "audit", "New: ")
def new_cost(miss, device):
    """It is far too small to be a finding by itself. In the near miss, the job has recovered."""

    def step(made, _):
        made.call("audit", 600, "sleep").passes()

    paces = {"before_ms": 50, "after_ms": 90} if miss else {"before_ms": 7, "after_ms": 9}
    words = {"where": "audit (/job/train.py:1)", "cause": "blocking-call", "finding": "It sleeps."}
    change = {"at": 1.8e9, "step": 5, "kind": "slower", "advice": "Look.", **paces, **words}
    return steps_of(step, device).noting(change=change)
