"""Servers, and past steps with a slow one among them, from the flight recorder's few samples."""

import random

import pytest

from profd.model import Options
from profd.trace import load, summarize
from tests.support.scenes import Scene
from tests.support.sources import PID, capture, manifest, ns, op, steps, target

LIB = "/usr/lib/python3.11"
HF = "/venv/site-packages/transformers/trainer.py"
MAIN = ["<module>", "/job/app.py", 40]
CALL = ["Module._call_impl", "/venv/site-packages/torch/nn/modules/module.py", 1]
SELECT = ["select", f"{LIB}/selectors.py", 1]
MONITOR = [["monitor", "/job/app.py", 50]]


def sampled(activities, end, every=100_000):
    """Lines for rounds of samples. An activity is a thread, a start, an end and a stack."""
    lines = []
    for time in range(every // 3, end, every):
        for at, (tid, _, _, stack) in enumerate(a for a in activities if a[1] <= time < a[2]):
            lines.append({"t": "stack", "id": len(lines), "frames": stack})
            lines.append(
                {"t": "sample", "stack": len(lines) - 1, "tid": tid, "time": ns(time + at)}
            )
    return lines


def server(folder, threaded, stalls, seed):
    """Ten seconds of 6 ms requests at random times. A monitor's thread sleeps throughout."""
    chance, now, events = random.Random(seed), 0, []
    loop = [MAIN, ["_run_once", f"{LIB}/asyncio/base_events.py", 1]]
    thread = [["process_request_thread", f"{LIB}/socketserver.py", 1]]
    handler = thread if threaded else [*loop, ["Handle._run", f"{LIB}/asyncio/events.py", 1]]
    handler = [*handler, ["predict", "/job/app.py", 20]]
    activities = [(PID - 1, 0, 10**8, MONITOR)]
    if threaded:
        activities.append((PID, 0, 10**8, [MAIN, ["serve", f"{LIB}/socketserver.py", 1], SELECT]))
    for number in range(250):
        tid, idle = PID + threaded * (number + 1), chance.randint(20_000, 45_000)
        activities += [(PID, now, now + idle, [*loop, SELECT])] * (not threaded)
        now += idle
        if number in stalls:
            activities.append((tid, now, now + 600_000, [*handler, ["reload", "/job/app.py", 9]]))
            # Another request queues behind it.
            activities += [(9000 + number, now + 200_000, now + 600_000, handler)] * threaded
            now += 600_000
        events.append(op("aten::addmm", now, now + 6000, tid=tid))
        activities.append((tid, now, now + 6000, [*handler, CALL]))
        now += 6000
    lines = [*steps(0, now), *sampled(activities, now)]
    return capture(folder, lines, events, step_source="clock")


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("threaded", [True, False])
def test_a_servers_spikes_are_named_and_its_idle_time_is_not_blamed(tmp_path, threaded, seed):
    [found] = summarize(load(server(tmp_path / "a", threaded, (50, 170), seed))).findings
    assert (found.cause, found.where) == (
        "periodic" if threaded else "event-loop",
        "reload (/job/app.py:9)",
    )
    assert "2 times" in found.headline and found.saves_ms == pytest.approx(1200, rel=0.15)

    calm = summarize(load(server(tmp_path / "b", threaded, (), seed)))
    assert (calm.findings, calm.verdict.headline) == ((), "The job mostly waits to be given work.")
    assert next(iter(calm.lines[0].states)) == "idle"


@pytest.mark.parametrize("slow", [(), (5,), (3, 8)])
def test_a_slow_step_of_operators_is_put_down_to_what_the_others_do_not_run(tmp_path, slow):
    scene, activities = Scene(), []
    trunk, loss = [MAIN, ["Trainer.train", HF, 1]], [["Trainer.compute_loss", HF, 4], CALL]
    for number in range(12):
        if number in slow:
            stack = [*trunk, ["Trainer._maybe_log", HF, 2], ["Trainer.evaluate", HF, 3], *loss]
            activities.append((PID, scene.now, scene.now + 1_200_000, stack))
            scene.run("aten::mm", 10_000, times=120)
        activities.append((PID, scene.now, scene.now + 251_000, [*trunk, *loss]))
        scene.train(forward=100_000, backward=150_000)
    scene.lines += sampled(activities, scene.now)
    summary = scene.summarize_as_capture(tmp_path)
    assert (f"Trainer.evaluate ({HF}:3)" in " ".join(summary.verdict.evidence)) == bool(slow)
    assert (summary.verdict.where == "<module> (/job/app.py:40)") or not slow
    gains = [found.saves_ms for found in summary.findings]
    assert gains == pytest.approx([0.9 * 200] * (len(slow) == 2), rel=0.05)


@pytest.mark.parametrize("is_past", [True, False])
def test_the_stall_of_past_steps_is_named_however_little_it_adds_to_the_mean(tmp_path, is_past):
    """Otherwise an incident's capture would deny what the incident says."""
    scene = Scene().train().wait(600_000, "upload").train()
    before = [610_000 if step % 500 == 1 else 10_000 for step in range(2000)]
    history = {"last_step": 2000, "duration_us": before}
    scene.lines.append({"t": "facts", "facts": {"history": history}})
    options = Options(last_steps=2) if is_past else Options()
    own = target(tmp_path, [*steps(*scene.boundaries), *scene.lines], scene.events)
    found = summarize(load(manifest(tmp_path, own, options=options))).findings
    assert [each.where for each in found] == ["upload (/job/train.py:7)"] * is_past
