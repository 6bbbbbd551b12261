"""One client and several daemons, over mutual TLS on loopback, with simulated ranks."""

import signal
import subprocess

import psutil
import pytest

from profd.agent._shared import reasons
from profd.client._hosts.clock import Offset
from profd.client.fleet import Fleet, on_hosts
from profd.model import Options, Rule, State
from tests.support.cluster import (
    free_port,
    log_of,
    needs_root,
    settings_of,
    simulate,
    steps_by_rank,
)
from tests.support.site import PROFCTL, eventually, named, spans_of


def two_hosts(cluster):
    hosts = [cluster.host(wait=False) for _ in range(2)]
    for index, host in enumerate(map(cluster.started, hosts)):
        simulate(host, first=2 * index, count=2, world=4)
    return hosts


@pytest.fixture(scope="module")
def hosts(shared_cluster):
    return two_hosts(shared_cluster)


@pytest.fixture
def home(shared_cluster):
    return shared_cluster.home


def host_list(hosts):
    return ",".join(host.address for host in hosts)


def fleet_of(home, hosts):
    return Fleet(on_hosts(host_list(hosts), 1), settings_of(home))


def test_all_ranks_record_the_same_steps_and_arrive_as_one_source(home, hosts, tmp_path):
    result = home.json("trigger", "--hosts", host_list(hosts), "--pa", 3)
    assert [t["host"] for t in result["targets"]] == [h.address for h in hosts for _ in range(2)]
    assert len(set(steps_by_rank(result).values())) == 1
    assert [host.client.captures() for host in hosts] == [[], []]

    home.profctl("export", result["id"], "-o", tmp_path / "t.json")
    work = named(spans_of(tmp_path / "t.json"), "work")
    assert len(work) == 12 and len({span["pid"] for span in work}) == 4
    assert [rank.rank for rank in home.client.summary(result["id"]).ranks] == [0, 1, 2, 3]


def test_every_trigger_is_logged_with_its_caller(home, hosts):
    home.profctl("trigger", "--hosts", host_list(hosts), "--ranks", 0, "--pa", 1)
    hosts[0].profctl("trigger", "--job", "nope", status=1)
    *_, remote, local = log_of(hosts[0].daemon, "trigger")
    assert remote["caller"].startswith("alice at 127.0.0.1:") and remote["capture"]
    assert (local["caller"], local["jobs"]) == ("local", ["nope"]) and local["refused"]


def test_list_shows_every_host_once_and_names_one_that_is_missing(home, hosts):
    closed, again = f"127.0.0.1:{free_port()}", hosts[0].address.replace("127.0.0.1", "localhost")
    done = home.profctl("list", "--hosts", f"{host_list(hosts)},{closed},{again}", status=3)
    assert "Job sim: 4 of 4 ranks" in done.stdout and len(done.stdout.splitlines()) == 6
    assert f"Host {closed} is missing. No daemon listens" in done.stderr


def test_an_unreachable_host_is_named_with_the_next_thing_to_try(home, hosts):
    closed = f"127.0.0.1:{free_port()}"
    assert "profd --listen" in home.profctl("trigger", "--hosts", closed, status=1).stderr
    some = ("trigger", "--hosts", f"{hosts[0].address},{closed}", "--pa", 1)
    message = home.profctl(*some, status=3).stderr
    assert "Ranks 2-3 are missing" in message and f"Host {closed} is missing" in message
    assert home.json(*some, "--ranks", "0-1")["state"] == "complete"


def test_a_missing_rank_and_a_failed_host_have_their_reason_codes(home, hosts):
    flags = ("--hosts", f"{hosts[0].address},127.0.0.1:{free_port()}", "--pa", 1)
    codes = [target["reason_code"] for target in home.json("trigger", *flags, status=3)["targets"]]
    assert codes == ["", "", reasons.MISSING, reasons.MISSING, reasons.HOST_FAILED]


def test_a_rule_applies_only_to_the_job_that_a_scheduler_placed(home, hosts):
    placement = on_hosts(host_list(hosts), 1)._replace(jobs=("slurm-7",))
    with Fleet(placement, settings_of(home)) as fleet:
        added = fleet.add_rule(Rule(hang_s=60))
        assert [host.client.rules()[0].jobs for host in hosts] == [("slurm-7",)] * 2
        assert fleet.remove_rules([rule.id for rule in added.values()]) == {}


def test_ctrl_c_ends_the_window_on_every_host_and_keeps_it(home, hosts):
    command = [*PROFCTL, "trigger", "--hosts", host_list(hosts), "--until-stopped", "--json"]
    profctl = home.start(command, agent=False)
    eventually(lambda: "recording" in profctl.stderr)
    profctl.process.send_signal(signal.SIGINT)
    assert profctl.process.wait() == 0, profctl.stderr
    assert len(steps_by_rank(home.json("show", "last"))) == 4


def test_a_download_that_fails_its_checksum_costs_only_that_host(home, hosts):
    with fleet_of(home, hosts) as fleet:
        fleet.trigger(options=Options(active_iters=1))
        *_, ended = fleet.watch()
        file = next(hosts[1].settings.store.glob(f"*/{ended.targets[3].artifacts[0].file}"))
        file.write_bytes(file.read_bytes()[::-1])
        seen = []
        capture = fleet.collect(lambda *done: seen.append(done))
    assert [t.state for t in capture.targets] == [State.COMPLETE] * 2 + [State.FAILED] * 2
    assert "damaged" in capture.targets[3].reason
    assert capture.targets[3].reason_code == reasons.HOST_FAILED
    assert seen[-1] == (sum(artifact.size for artifact in ended.artifacts),) * 2
    hosts[1].client.remove(file.parent.name)


def test_traces_that_do_not_fit_here_stay_on_their_hosts(shared_cluster, hosts):
    small = shared_cluster.site(PROFD_STORE_LIMIT="100")
    message = small.profctl("trigger", "--hosts", host_list(hosts), "--pa", 1, status=1).stderr
    assert "PROFD_STORE_LIMIT" in message and list(small.settings.store.iterdir()) == []
    for host in hosts:
        assert f"{host.client.remove('last')} on {host.address}" in message


@needs_root
@pytest.mark.long
def test_ranks_with_the_same_pid_on_two_hosts_stay_apart(cluster, tmp_path):
    apart = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*apart, "true"]).returncode:
        pytest.skip("pid namespaces are not available")
    hosts = [cluster.host(prefix=apart) for _ in range(2)]
    for rank, host in enumerate(hosts):
        [daemon] = psutil.Process(host.daemon.pid).children()
        same_pid = ["sh", "-c", 'echo 5000 > /proc/sys/kernel/ns_last_pid && exec "$@"', "sh"]
        inside = ["nsenter", f"--target={daemon.pid}", "--pid", "--mount", *same_pid]
        simulate(host, first=rank, world=2, prefix=inside)
    flags = ("--hosts", host_list(hosts), "--pa", 1, "-o", tmp_path / "t.json")
    assert [t["pid"] for t in cluster.home.json("trigger", *flags)["targets"]] == [5001, 5001]
    assert len({span["pid"] for span in named(spans_of(tmp_path / "t.json"), "work")}) == 2


def test_a_daemon_that_dies_in_the_window_costs_only_its_ranks(cluster):
    hosts = two_hosts(cluster)
    with fleet_of(cluster.home, hosts) as fleet:
        fleet.trigger(options=Options(until_stopped=True))
        next(capture for capture in fleet.watch() if capture.state is State.RECORDING)
        hosts[1].daemon.process.kill()
        fleet.stop()
        capture = fleet.collect()
    assert [t.state for t in capture.targets] == [State.COMPLETE] * 2 + [State.FAILED] * 2
    assert capture.state is State.PARTIAL and "was lost" in capture.targets[2].reason


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hosts", "127.0.0.1:[1-2]", "--pid", 1], "one host only"),
        (["--hosts", "127.0.0.1:1", "--detach"], "cannot --detach"),
        (["--hosts", "127.0.0.1:1", "--slurm-job", 1], "Give one of them"),
        (["--slurm-job", "1; true"], "not a Slurm job's id"),
        (["--k8s-namespace", "x"], "Add --k8s-selector"),
    ],
)
def test_options_that_do_not_go_together_are_refused(home, flags, message):
    assert message in home.profctl("trigger", *flags, status=2).stderr


def test_clock_bounds_hold_however_lopsided_the_delays_are():
    behind = 300
    slow_there = Offset.of_exchange(1000, 1090 - behind, 1092)
    slow_back = Offset.of_exchange(2000, 2002 - behind, 2092)
    both = slow_there.narrowed(slow_back)
    assert (both.ns, both.error_ns) == (behind, 2)
    assert abs(slow_there.ns - behind) <= slow_there.error_ns


def test_past_steps_are_the_same_on_every_host(cluster):
    hosts = [cluster.host() for _ in range(2)]
    env = {"WORLD_SIZE": "2", "MEETING": str(cluster.home.root / "meeting"), "PROFD_JOB": "j"}
    for rank, host in enumerate(hosts):
        host.job("ring.light", ready=False, env={**env, "RANK": str(rank)})
    eventually(lambda: all(any(p.step > 30 for p in host.client.processes()) for host in hosts))
    for last in (5, "300ms"):
        result = cluster.home.json("trigger", "--hosts", host_list(hosts), "--last", last)
        assert [target["rank"] for target in result["targets"]] == [0, 1]
        assert len(set(steps_by_rank(result).values())) == 1
        counts = cluster.home.counts(cluster.home.client.capture(result["id"]))
        assert counts["forward"] == 2 * result["targets"][0]["steps"] > 0
