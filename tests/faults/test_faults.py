"""A few of the seeded faults, on four real ranks. `make faults` runs a hundred."""

import os
import signal

import pytest

from profd.client import Rule
from tests.faults import scoring
from tests.support.site import eventually


@pytest.fixture(scope="module")
def server(shared_site):
    return scoring.start_server(shared_site)


@pytest.mark.parametrize("seed", [1, 3, 4, 23, 27, 93])
def test_the_rank_and_the_kind_of_a_fault_are_named(shared_site, server, seed):
    result = scoring.run(shared_site, server, seed, with_dumps=seed == 3)
    kind, finding = result.fault["kind"], result.answer["finding"]
    assert result.is_right and result.answer["kind"] in (kind, "signal"), finding
    assert kind in ("dead", "different_sizes") or result.fault["function"] in finding
    if seed == 3:
        assert scoring.from_dumps(result.dumps) == [result.fault["rank"]]


def test_a_hang_incident_names_the_rank_that_the_others_wait_for(shared_site, server):
    client = shared_site.client
    rule = client.add_rule(Rule(jobs=("fault-5",), hang_s=1))
    fault = server.ask("start 5")
    found = eventually(lambda: len(each := client.incidents(rule.selector)) == 4 and each)
    assert {incident.culprits for incident in found} == {(fault["rank"],)}
    assert "Cause: Rank 2 never arrived" in shared_site.profctl("incidents").stdout
    client.remove_rule(rule.id)
    server.ask("stop")


def test_a_hang_that_was_read_keeps_its_root_once_it_is_cancelled(shared_site, server):
    fault = server.ask("start 83")  # two ranks are in each call, so stacks alone could not tell
    assert shared_site.json("stacks", "--job", "fault-83")["culprits"] == [fault["rank"]]
    for pid in fault["pids"]:
        os.kill(pid, signal.SIGSTOP)
    server.ask("stop")
    answer = shared_site.json("postmortem", "--job", "fault-83")
    assert (answer["kind"], answer["culprits"]) == ("cycle", [fault["rank"]])
