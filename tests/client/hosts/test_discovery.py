"""Reading Slurm's answers. tests/deploy/test_slurm.py asks a real Slurm."""

import pytest

from profd.client._hosts import discovery
from profd.model import Invalid, NotFound

HETEROGENEOUS = "1234|RUNNING|cpu1|1234+0\n1235|RUNNING|gpu[1-2]|1234+1\n"
FIRST, SECOND = [7572, 7573, 7574, 7575], [7576, 7577, 7578, 7579]


@pytest.fixture
def place(monkeypatch):
    def find(job, queue):
        monkeypatch.setattr(discovery, "_run", lambda name, *_: queue if name == "squeue" else "")
        found = discovery.in_slurm(job, 9)
        return {h.name: [a.port for a in h.addresses] for h in found.hosts}, found.jobs

    return find


def test_a_heterogeneous_job_is_all_of_its_components(place):
    hosts, jobs = place("1234", HETEROGENEOUS)
    assert hosts == {
        "cpu1": [*FIRST, 9],
        "gpu1": [*FIRST, *SECOND, 9],
        "gpu2": [*FIRST, *SECOND, 9],
    }
    assert jobs == ("slurm-1234", "slurm-1235")


def test_one_component_can_be_chosen_though_squeue_lists_them_all(place):
    assert place("1234+0", HETEROGENEOUS) == ({"cpu1": [*FIRST, 9]}, ("slurm-1234",))
    assert list(place("1234+1", HETEROGENEOUS)[0]) == ["gpu1", "gpu2"]
    with pytest.raises(NotFound, match="not in the queue"):
        place("1234+2", HETEROGENEOUS)


def test_an_array_is_refused_with_the_name_of_a_task_that_is_running(place):
    with pytest.raises(Invalid, match="like 1234_5"):
        place("1234", "1240|RUNNING|a|1234_5\n1234|RUNNING|b|1234_6\n")
    assert place("1234_5", "1240|RUNNING|a|1234_5\n") == (
        {"a": [*range(7596, 7600), 9]},
        ("slurm-1240",),
    )
