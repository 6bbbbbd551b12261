"""What past steps take from the time around them."""

from profd.trace._readers.capture import past_steps
from profd.trace._readers.capture.spans import SampleLine, Spans, StepLine, UsageLine

MS = 10**6


def spans(*lengths_ms):
    """Steps of these lengths, after 1,000 of 10 ms, each with one sample 3 ms into it."""
    found = Spans(earlier_starts=list(range(0, 10_001 * MS, 10 * MS)), stacks={1: (), 2: ()})
    found.samples = [SampleLine(1, 7, start + 3 * MS, "sleep") for start in found.earlier_starts]
    start = found.earlier_starts[-1]
    for number, length in enumerate(lengths_ms, 1001):
        found.steps.append(StepLine(number, start, start := start + length * MS))
    return found


def offsets(found, step):
    times = [found.steps[0].start + row[1] for row in found.facts["borrowed"]["samples"]]
    return [time - step.start for time in times if step.start <= time < step.end]


def test_a_usual_step_borrows_samples_at_the_same_point_and_a_slow_one_does_not():
    past_steps.complete(found := spans(10, 100, 11))
    usual, slow, longer = (offsets(found, step) for step in found.steps)
    assert (set(usual), slow, set(longer)) == ({3 * MS}, [], {3.3 * MS})
    assert len(usual + longer) == 199  # and one of its own
    assert len(found.samples) == len(spans().samples)


def test_one_step_with_operators_among_many_gets_half_of_the_samples():
    found = spans(*[10] * 70)
    found.steps[1:] = [StepLine(s.n, s.start, s.end, operators=False) for s in found.steps[1:]]
    past_steps.complete(found)
    assert 99 <= len(offsets(found, found.steps[0])) < 105


def test_usage_and_history_are_of_the_time_of_the_steps():
    found = spans(1500)
    for second in (8, 10, 11, 12, 13):
        changes = {"seconds": 1.0, "user_s": float(second), "cores": 2.0}
        found.usage.append(UsageLine(second * 1000 * MS, changes))
    found.facts["history"] = {"last_step": 1002, "gc_us": [5, 6, 7, 8]}
    past_steps.complete(found)
    assert found.facts["usage"] == {"seconds": 2, "user_s": 23, "cores": 2}
    assert found.facts["history"] == {
        "last_step": 1000,
        "duration_us": [10_000] * 1000,
        "gc_us": [5, 6],
    }


def test_a_stall_borrows_nothing_from_an_earlier_one_that_was_as_long():
    found = spans(10, 600)
    found.earlier_starts.insert(0, -600 * MS)
    found.samples.append(SampleLine(2, 7, -300 * MS, "sleep"))
    del found.samples[:950]
    past_steps.complete(found)
    assert offsets(found, found.steps[0]) and not offsets(found, found.steps[1])
