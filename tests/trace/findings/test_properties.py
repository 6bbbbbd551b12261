"""What holds for any job, whichever source recorded it."""

import random
import re

import msgspec
import pytest
from msgspec.structs import astuple

from profd.model import Options
from profd.trace import load
from profd.trace._analysis.account import Account
from profd.trace._analysis.slices import total
from profd.trace._findings.engine import Judgement
from profd.trace._findings.failures import Failures
from profd.trace._findings.wording import time_text
from profd.trace._summary import analyse
from tests.support.gpu_scenes import ELEMENTWISE
from tests.support.sampled_scenes import LAYER, MAIN, UPDATE, job, own
from tests.support.scenes import LOADER
from tests.support.sources import device, manifest, target
from tests.trace.findings.examples.device import reduce


def any_job(chance, on_device):
    def length():
        return chance.choice([40, 900, 3000, 20_000])

    def update(made, time):
        with made.updating():
            made.compute("aten::add_", time, [MAIN, UPDATE], kernel=ELEMENTWISE)

    moves = [
        lambda j, time: j.call("prepare", time),
        lambda j, time: j.call("upload", time, "sleep"),
        lambda j, time: j.wait(time),
        lambda j, time: j.sample(time, [MAIN, own("load")]).run(LOADER, time, "user_annotation"),
        lambda j, time: j.sample(time, [MAIN]).run("garbage collection", time, "gc"),
        lambda j, time: j.compute("aten::mul", 10, [MAIN, own("loop")], True, time // 100 + 1),
        lambda j, time: j.compute("aten::sort", time, [MAIN, own("rank")], kernel=ELEMENTWISE),
        lambda j, time: j.compute("aten::linear", time, [MAIN, own("score"), LAYER]),
        lambda j, time: j.item() if on_device else j.wait(10),
        reduce,
        update,
    ]
    # Each move comes in every step, in every fourth, or in one.
    program = [(chance.choice(moves), length(), chance.choice([1, 1, 1, 4, 99])) for _ in range(4)]

    def step(made, number):
        for move, time, period in program:
            if number % period == 0:
                move(made, time * min(period, 8))
        made.passes().end_step()

    return job(step, chance.randrange(1, 10), on_device)


def window(folder, made, chance):
    normal_ms = made.now / len(made.boundaries) / 1e3 * chance.choice([0.5, 1, 2])
    return manifest(
        folder, target(folder, made.span_lines(), made.events, normal_step_ms=normal_ms)
    )


def past_steps(folder, made, chance):
    lines = made.span_lines()
    for line in lines:
        if line["t"] == "step":
            line["operators"] = chance.random() < 0.4
    on_host = [each for each in made.events if each["cat"] not in ("kernel", "cuda_runtime")]
    lines += [device(requested=False)] if made.on_device else []
    return manifest(folder, target(folder, lines, on_host), options=Options(last_steps=9))


def past_steps_with_events(folder, made, chance):
    known_from = chance.choice([0, made.now // 3])
    return made.as_past_steps(folder, lambda: chance.random() < 0.4, known_from)


def samples(folder, made, chance):
    lines = [{**each, "state": ""} if each["t"] == "sample" else each for each in made.lines]
    return manifest(folder, target(folder, [{"t": "sampling", "interval": 10**6}, *lines]))


def strangers_file(folder, made, chance):
    return made.write(folder / "trace.json")


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    "source", [window, past_steps, past_steps_with_events, samples, strangers_file]
)
def test_the_account_adds_up_bounds_every_gain_and_agrees_with_its_page(tmp_path, source, seed):
    chance = random.Random(seed)
    made = any_job(chance, on_device=seed % 2)
    summary, [rank] = analyse(load(source(tmp_path, made, chance)))
    account = Account(rank)
    assert total(account.slices) == pytest.approx(account.step)
    assert all(0 <= each.exposed_ns <= each.ns for each in account.slices)
    for claim in Judgement(account, Failures()).found:
        assert 0 < claim.saves <= (total(claim.slices) or account.step) * 1.000001, claim.cause

    [figures] = summary.ranks
    step_ms = sum(astuple(figures.phases))
    assert step_ms == pytest.approx(account.step / 1e6)
    if figures.steps:
        assert sum(each.duration_ms for each in figures.steps) == pytest.approx(
            step_ms * len(figures.steps)
        )
    if summary.lines:
        assert sum(each.step_ms for each in summary.lines) == pytest.approx(step_ms)
    gains = [each.saves_ms for each in summary.findings]
    assert gains == sorted(gains, reverse=True) and all(gain <= step_ms for gain in gains)
    text = msgspec.json.encode([summary.verdict, summary.findings]).decode()
    assert set(re.findall(r"of the (\S+ \S+) (?:step|trace) \(", text)) <= {time_text(account.step)}
