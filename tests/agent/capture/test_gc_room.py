"""A capture's own objects must not cost the job a full garbage collection."""

import pytest

pytestmark = pytest.mark.recorders("kineto")


def test_a_first_capture_brings_on_no_full_collection_even_if_one_is_due(site):
    job = site.job("hazards.full_collection_is_due")
    before = job.ask("collections")
    site.capture(job, active_iters=20, shapes=True, modules=True)
    assert job.ask("collections") == before
    assert job.ask("allocate") == before + 1
