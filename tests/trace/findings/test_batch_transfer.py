"""The training thread waits while it takes a batch's tensors over from a worker."""

import pytest

from tests.support.sampled_scenes import FETCH, MAIN, TORCH, job
from tests.support.sources import op

REBUILD = ["rebuild_storage_fd", f"{TORCH}/multiprocessing/reductions.py", 1]
WORKERS = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


@pytest.mark.parametrize("tensors", [1, 100])
def test_only_many_tensors_are_blamed_since_one_is_held_up_by_its_worker(tmp_path, tensors):
    def step(made, _):
        starts = range(made.now + 100, made.now + 30_000, 30_000 // tensors)
        made.events += [op("aten::set_", start, start + 5) for start in starts]
        made.sample(30_000, [MAIN, FETCH[0], REBUILD], "io")
        made.run(WORKERS, 30_000, "user_annotation").learn()

    first = job(step).answer(tmp_path).findings[0]
    assert first.cause == ("batch-transfer" if tensors > 1 else "slow-sample")
