from random import Random

import pytest
from msgspec.structs import replace

from profd.cli._render.diff import print_diff
from profd.model import NotFound
from profd.model.summary import Finding
from profd.trace import diff, load
from profd.trace._diff import findings
from tests.support.scenes import repeat
from tests.support.sources import PID, capture, ns


@pytest.fixture
def noisy(tmp_path):
    def noisy(seed, steps=20, slower=0, extra=0):
        random = Random(seed)

        def step(scene, _):
            for number in range(30):
                length = round(random.lognormvariate(6, 0.4))
                scene.run(f"aten::op{number}", length + slower * (number == 3))
            scene.run("aten::extra", 300, times=extra).end_step()

        return load(repeat(step, steps).write(tmp_path / f"{seed}.json", rank=seed))

    return noisy


@pytest.mark.parametrize("steps", [3, 20])
def test_two_runs_of_one_job_differ_only_by_noise(noisy, steps):
    for seed in range(0, 10, 2):
        result = diff(noisy(seed, steps), noisy(seed + 1, steps))
        assert {change.significance for change in (result.step, *result.changes)} == {"noise"}


def test_changes_are_ranked_and_are_per_step_whatever_the_windows(noisy):
    result = diff(noisy(0, steps=10), noisy(1, steps=40, slower=3000, extra=2))
    first, second, third = result.changes[:3]
    assert (first.name, first.delta_ms) == ("aten::op3", pytest.approx(3, abs=0.2))
    assert (second.name, second.a_calls, second.b_calls) == ("aten::extra", 0, 2)
    assert [c.significance for c in (result.step, first, second)] == ["change"] * 3
    assert third.significance == "noise"


def test_one_very_slow_step_does_not_hide_a_change_in_all_of_them(tmp_path):
    quick = repeat(lambda s, _: s.train()).write(tmp_path / "a.json")
    slow = repeat(lambda s, n: s.train(900_000 if n == 3 else 30_000)).write(tmp_path / "b.json")
    first = diff(load(quick), load(slow)).changes[0]
    assert (first.name, first.significance) == ("aten::mm", "change")


def test_too_few_steps_cannot_tell_change_from_noise(noisy):
    first = diff(noisy(0, steps=2), noisy(1, slower=3000)).changes[0]
    assert (first.name, first.significance, first.noise_ms) == ("aten::op3", "unknown", None)


def test_two_ranks_of_one_trace_are_compared(noisy, tmp_path):
    noisy(0), noisy(5, slower=3000)
    both = load(tmp_path)
    assert diff(both, both, 5, 0).changes[0].delta_ms == pytest.approx(-3, abs=0.2)
    with pytest.raises(NotFound, match=r"no rank 1\. It has rank 0, rank 5"):
        diff(both, both, 0, 1)


def test_a_function_has_the_time_that_the_table_of_lines_gives_it(tmp_path):
    def run(name, length):
        scene = repeat(lambda s, _: s.wait(length, "log.<locals>.<listcomp>").train())
        (folder := tmp_path / name).mkdir()
        return scene.summarize_as_capture(folder), load(folder)

    (_, a), (summary, b) = run("a", 5_000), run("b", 20_000)
    [change] = [each for each in diff(a, b).changes if each.kind == "function"]
    assert (change.name, change.significance) == ("log (train.py)", "change")
    [spot], line = summary.hotspots, summary.lines[0]
    assert (spot.function, line.where) == ("log", "log (/job/train.py:7)")
    assert [change.b_ms, spot.step_ms, line.states["Python"]] == pytest.approx([20] * 3)


def test_of_two_sampled_sides_a_function_has_its_share_of_each_second(tmp_path):
    def run(name, every):
        lines = [{"t": "sampling", "interval": 10**7}]
        for number, function in enumerate(("work", "log")):
            lines.append({"t": "stack", "id": number, "frames": [[function, "/job/train.py", 7]]})
        for at in range(400):
            stack = int(at % every == 0)
            lines.append({"t": "sample", "stack": stack, "tid": PID, "time": ns(10_000 * at)})
        (folder := tmp_path / name).mkdir()
        return load(capture(folder, lines))

    changes = {each.name: each for each in diff(run("a", 10), run("b", 2)).changes}
    log = changes["log (train.py)"]
    assert (log.a_ms, log.b_ms) == pytest.approx((100, 500)) and log.significance == "change"


def spiky(path, every, steps=45, spike=600_000):
    scene = repeat(lambda s, n: s.train(spike if n % every == 7 else 20_000 + n), steps)
    return load(scene.write(path))


def test_spikes_that_hide_in_the_spread_of_the_mean_are_a_change(tmp_path, capsys):
    a, b = spiky(tmp_path / "a.json", 15), spiky(tmp_path / "b.json", 1)
    result = diff(a, b)
    assert (result.a.tail.spikes, result.b.tail.spikes) == (3, 0)
    assert result.step.significance == result.tail.significance == "change"
    print_diff(result, "ab", 3), print_diff(diff(b, a), "ba", 3)
    text = capsys.readouterr().out
    assert "The spikes are gone" in text and "new spikes" in text and "No clear" not in text
    assert diff(a, a).tail.significance == "noise"


@pytest.mark.parametrize(("every", "other_steps"), [(100, 45), (15, 6)])
def test_one_spike_or_a_window_too_short_to_hold_one_settles_nothing(tmp_path, every, other_steps):
    result = diff(spiky(tmp_path / "a.json", every), spiky(tmp_path / "b.json", 1, other_steps))
    assert (result.step.significance, result.tail.significance) == ("noise", "unknown")


def test_resident_memory_is_compared_if_the_trace_gives_a_size_that_could_be_true(noisy):
    a, b = noisy(0), noisy(1)
    assert diff(a, b).memory == ()
    a.ranks[0].metadata["profdFacts"] = {"memory_bytes": 1 << 30}
    for size, expected in ((1 << 29, "change"), (10**9, "noise")):
        b.ranks[0].metadata["profdFacts"] = {"memory_bytes": size}
        assert [each.significance for each in diff(a, b).memory] == [expected]
    for facts in (7, *({"memory_bytes": bad} for bad in ("1", True, -1, float("nan"), 10**400))):
        b.ranks[0].metadata["profdFacts"] = facts
        assert [(each.b_bytes, each.significance) for each in diff(a, b).memory] == [
            (None, "unknown")
        ]


def test_a_finding_remains_though_its_line_or_folder_has_changed(noisy, capsys):
    def finding(cause, where=None, rank=None):
        return Finding(cause=cause, headline=f"About {cause}.", where=where, rank=rank)

    changes = findings.compare(
        [finding("sync", "log (/a/train.py:3)"), finding("gc"), finding("late", rank=1)],
        [finding("sync", "log (/b/train.py:9)"), finding("late", rank=2)],
    )
    assert [(each.status, (each.a or each.b).cause) for each in changes] == [
        ("gone", "gc"),
        ("gone", "late"),
        ("new", "late"),
        ("remains", "sync"),
    ]
    print_diff(replace(diff(noisy(0), noisy(1)), findings=changes), "ab", 3)
    assert "Gone:    About gc." in capsys.readouterr().out


def test_usual_steps_that_have_halved_are_a_change_though_evaluations_widen_the_spread(tmp_path):
    def run(name, step):
        scene = repeat(lambda s, n: s.train(forward=step * (7 if n % 10 == 0 else 1)), times=22)
        return load(scene.write(tmp_path / name))

    before = run("a.json", 280_000)
    assert diff(before, run("b.json", 130_000)).step.significance == "change"
    assert diff(before, run("c.json", 260_000)).step.significance == "noise"
