"""Causes in how the host drives a device, and in how ranks wait for each other."""

from tests.support.gpu_scenes import ALL_REDUCE
from tests.support.sampled_scenes import BACKWARD, MAIN, TORCH, job, own
from tests.support.scenes import NODE
from tests.trace.findings.examples import DEVICE, example, mentions, steps_of


@example("synchronisation", "report", ".item()", DEVICE)
def synchronisation(miss, device):
    """The queue would hide the tokenizer. In the near miss, nothing follows the wait."""

    def step(made, _):
        made.call("tokenize", 200 if miss else 6000).passes()
        made.sample(8000, [MAIN, own("report")]).item().end_step()

    return job(step, on_device=device)


@example("allocator", "tidy", "empty_cache()", DEVICE)
def allocator(miss, device):
    """In the near miss, only the first step fills the cache."""

    def step(made, number):
        if not (miss and number):
            made.sample(4000, [MAIN, own("tidy")]).run("cudaMalloc", 2000, "cuda_runtime", times=2)
        made.passes()

    return steps_of(step, device)


@example("pageable-copies", "upload", "pin_memory=True", DEVICE)
def copies(miss, device):
    length = 300 if miss else 6000
    return steps_of(
        lambda j, _: j.sample(length, [MAIN, own("upload")]).copy(length).passes(), device
    )


@example("cpu-operators", "augment", "Move the tensors", DEVICE)
def cpu_operators(miss, device):
    length = 300 if miss else 20_000
    return steps_of(
        lambda j, _: j.sample(length, [MAIN, own("augment")]).run("aten::sort", length).passes(),
        device,
    )


def reduce(made, length, frames=(MAIN, BACKWARD)):
    if made.on_device:
        return made.compute("nccl:all_reduce", length, frames, kernel=ALL_REDUCE)
    made.sample(length, list(frames), "lock")
    return made.beside("gloo:all_reduce", length, "user_annotation").wait(length)


@example("object-collective", "share", "tensors instead")
def object_collectives(miss, device):
    name = "all_gather" if miss else "all_gather_object"
    frames = [MAIN, own("share"), [name, f"{TORCH}/distributed/distributed_c10d.py", 1]]
    return steps_of(lambda j, _: j.sample(20_000, frames, "python").wait(20_000).passes(), device)


@example("no-sync", "configure", "forward pass inside")
def reduces_each_pass(miss, device):
    def step(made, _):
        for last in (False, False, False, True):
            made.run("DistributedDataParallel.forward", 10, "user_annotation").passes()
            if last or not miss:
                with made.within(NODE, "cpu_op"):
                    made.run("c10d::allreduce_", 10)
                reduce(made, 6000)

    return steps_of(step, device).noting(code=mentions("no_sync"))


@example("communication", "main", "Check the link")
def communication(miss, device):
    return [steps_of(lambda j, _: reduce(j.passes(), 900 if miss else 9000), device)] * 2


@example("uneven-work", "main", "wait for rank 1")
def stragglers(miss, device):
    def rank(layers, waits):
        def step(made, _):
            reduce(made.compute("aten::linear", 1000, learns=True, times=layers).backward(), waits)

        return steps_of(step, device)

    return [rank(8, 3300), rank(9, 300)] if miss else [rank(3, 18_300), rank(9, 300)]


@example("devices-take-turns", "main", "one process for each", DEVICE)
def devices_take_turns(miss, device):
    """In the near miss, the two devices work at the same time."""

    def step(made, _):
        made.compute("aten::linear", 5000)
        if not miss:
            made.free[8] = made.free[7]
        made.compute("aten::linear", 5000, stream=8)
        made.events[-3]["pid"] = 1

    return steps_of(step, device)


@example("straggler", None, "wait for rank 1. Its device is slower", DEVICE)
def late_device(miss, device):
    """In the near miss, the ranks take turns at having the longer batch."""

    def rank(*own_work_ms):
        made = steps_of(lambda made, _: made.passes(), device)
        made.by_events = True
        return made.noting(own_work_ns=[ms * 10**6 for ms in own_work_ms * 4])

    return [rank(3, 3, 6), rank(3, 6, 6)] if miss else [rank(3, 3, 3), rank(6, 6, 6)]


@example("throttled-device", None, "throttled by heat", DEVICE)
def throttled_device(miss, device):
    """In the near miss, its power limit lowers the clock, as it does in any heavy job."""
    reason = "power" if miss else "heat"
    health = {"device_clock_ratio": 0.65, f"device_{reason}_throttled_ratio": 1.0}
    return steps_of(lambda made, _: made.passes(), device).noting(health=health)
