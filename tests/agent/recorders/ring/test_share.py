"""The share of steps that get operators, with no process and no clock."""

import pytest

from profd.agent._recorders.ring.share import BUDGET, RECORD_NS, Share

MS = 10**6


def settled(records, step_ms, share=None, steps=200):
    share = share or Share()
    for _ in range(steps):
        share.observe(records, step_ms * MS + records * RECORD_NS, step_ms * MS)
    return share


def test_a_job_with_few_operators_keeps_them_all():
    assert settled(10_000, 500).value == 1


@pytest.mark.parametrize("step_ms", [8, 20, 60])
def test_the_share_of_a_dense_job_uses_the_budget(step_ms):
    cost = settled(10_000, step_ms).value * 10_000 * RECORD_NS / (step_ms * MS)
    assert cost == pytest.approx(BUDGET)


def test_a_job_near_the_limit_keeps_what_the_link_thread_leaves_room_for():
    def share(spent):
        (found := Share()).observe(2000, 32 * MS + 2000 * RECORD_NS, 16 * MS, spent)
        return found.value

    assert share(0.004) == 1 and 2 / 3 < share(0.007) < 0.013 / (2000 * RECORD_NS / (32 * MS))


def test_a_rise_in_load_counts_at_once_and_a_fall_soon():
    share = settled(10_000, 10, settled(100, 500), steps=1)
    assert share.value == settled(10_000, 10).value
    assert share.value < settled(100, 500, share, steps=1).value < 1
    assert settled(100, 500, share, steps=5).value == 1


def test_the_busy_part_of_a_long_step_is_not_taken_for_all_of_it():
    share = Share()
    share.observe(100_000, 100 * MS, 5000 * MS)
    assert share.value == 1
    share.observe(0, 4900 * MS, 5000 * MS)
    assert share.value == 1
