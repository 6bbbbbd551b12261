"""Nothing is lost when the daemon or a client dies, or a disk is full."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from profd.config import daemon_is_up
from profd.model import ProfdError, State, Unreachable
from tests.support.site import PROFCTL, eventually


@pytest.fixture(scope="module")
def site(shared_site):
    return shared_site


@pytest.fixture(scope="module")
def job(hazardous_job):
    return hazardous_job


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill(folder, leaving):
    free = os.statvfs(folder)
    (folder / "ballast").write_bytes(bytes(free.f_bavail * free.f_frsize - leaving))


@pytest.mark.parametrize("phase", [State.WAITING, State.WARMUP, State.RECORDING, State.FINISHING])
@pytest.mark.recorders("kineto")
def test_a_capture_outlives_a_daemon_killed_in_any_phase(site, job, phase):
    earlier = site.capture(job, active_iters=1)
    capture = site.trigger(job, until=phase, wait=100, warmup=100, active_iters=150)
    site.kill_daemon()
    assert site.counts(site.result(capture))["aten::mse_loss"] == 150
    assert site.client.download(earlier.id, site.root / earlier.id) == earlier


@pytest.mark.recorders("kineto")
def test_a_daemon_killed_while_checking_finishes_the_check_after_its_restart(site):
    job = site.job("hazards.anything")
    site.capture(job, active_iters=1)
    readers = psutil.Process(site.client.info().pid).children()
    for reader in readers:
        reader.suspend()
    capture = site.trigger(job, until=State.STORING, active_iters=3)
    manifest = site.settings.store / capture.id / "manifest.json"
    eventually(lambda: ".kineto.zst" in manifest.read_text())
    site.kill_daemon()
    for reader in readers:
        reader.kill()
    job.finish()
    assert site.counts(site.result(capture))["aten::mse_loss"] == 3


DIES_WHILE_STORING = """
import os
from profd.daemon._store.store import Store
from profd.daemon.main import main
Store.add = lambda *_: os.kill(os.getpid(), 9)
main()
"""


@pytest.mark.long
def test_past_steps_outlive_a_daemon_that_is_killed_before_it_has_stored_them(site, job):
    site.stop_daemon()
    daemon = site.start([sys.executable, "-c", DIES_WHILE_STORING], agent=False)
    eventually(lambda: daemon_is_up(site.settings))
    before = eventually(lambda: [p.step for p in site.client.processes() if p.step > 5])[0]
    with suppress(Unreachable):
        site.trigger(job, last_steps=3)
    daemon.process.wait()
    died = time.time()
    site._forget_client()
    capture = site.result(site.client.capture("last"))
    [target], spans = capture.targets, site.trace(capture)
    assert target.steps == 3 and target.last_step >= before - 1
    assert spans.events.end.max() < died * 1e9  # not those before the restart


def test_the_agent_ends_the_window_with_neither_client_nor_daemon(site, job):
    flags = ["--pid", str(job.pid), "--until-stopped", "--timeout", "2s"]
    cli = site.start([*PROFCTL, "trigger", *flags], agent=False)
    eventually(lambda: "recording" in cli.stderr)
    cli.process.kill()
    site.kill_daemon()
    eventually(lambda: job.ask("profiling") is False)
    capture = site.result(site.client.capture("last"), State.PARTIAL)
    assert site.counts(capture)["aten::mse_loss"] == capture.targets[0].steps


def test_a_client_whose_daemon_dies_says_where_to_look(site, job):
    cli = site.start([*PROFCTL, "trigger", "--pid", str(job.pid), "--until-stopped"], agent=False)
    eventually(lambda: "recording" in cli.stderr)
    capture = site.reach(site.client.capture("last"), State.RECORDING, steps=1)
    site.stop_daemon()
    assert cli.process.wait() == 1 and f"profctl show {capture.id}" in cli.stderr
    site.result(capture)


def test_a_capture_whose_job_died_with_the_daemon_is_marked_as_failed(site):
    job = site.job("hazards.anything")
    capture = site.trigger(job, until=State.RECORDING, until_stopped=True)
    site.kill_daemon()
    os.kill(job.pid, signal.SIGKILL)
    assert "daemon was restarted" in site.result(capture, State.FAILED).targets[0].reason


def test_a_full_store_keeps_what_it_has_and_gets_the_trace_once_there_is_room(
    site, job, small_disk
):
    site.stop_daemon()
    usual, site.env["PROFD_STORE"] = site.env["PROFD_STORE"], str(small_disk / "store")
    try:
        earlier = site.capture(job, active_iters=1)
        fill(small_disk, leaving=0)
        with pytest.raises(ProfdError, match="No space left"):
            site.trigger(job)
        (small_disk / "ballast").unlink()
        fill(small_disk, leaving=12_288)
        capture = site.capture(job, State.FAILED, active_iters=100)
        assert "No space left" in capture.targets[0].reason
        assert site.counts(earlier)["aten::mse_loss"] == 1

        (small_disk / "ballast").unlink()
        site.stop_daemon()
        eventually(lambda: site.client.capture(capture.id).state is State.COMPLETE)
        assert site.counts(capture)["aten::mse_loss"] == 100
    finally:
        site.stop_daemon()
        site.env["PROFD_STORE"] = usual


@pytest.mark.recorders("kineto")
def test_a_job_whose_temporary_disk_is_full_saves_elsewhere(site, small_disk):
    job = site.job("hazards.anything", env={"TMPDIR": str(small_disk)})
    fill(small_disk, leaving=8192)
    assert site.counts(site.capture(job, active_iters=20))["aten::mse_loss"] == 20
    assert not list(small_disk.glob("profd-*"))
    job.finish()


@pytest.mark.recorders("kineto")
def test_a_trace_that_cannot_be_saved_whole_is_never_called_complete(site):
    job = site.job("hazards.anything")
    psutil.Process(job.pid).rlimit(psutil.RLIMIT_FSIZE, (100_000, 100_000))
    [target] = site.client.wait(site.trigger(job, active_iters=20).id).targets
    assert target.state in (State.PARTIAL, State.FAILED) and target.reason
    job.finish()


def test_a_damaged_capture_is_explained_and_hides_no_other(site, job):
    damaged, newer, whole = (site.capture(job, active_iters=1) for _ in range(3))
    (site.settings.store / damaged.id / "manifest.json").write_text("{")
    (site.settings.store / newer.id / "manifest.json").write_text('{"format": 99}')
    assert "damaged" in site.profctl("show", damaged.id, status=1).stderr
    assert "Upgrade" in site.profctl("show", newer.id, status=1).stderr
    assert site.client.capture("last") == whole
    site.profctl("rm", damaged.id, newer.id)
    (site.settings.store / whole.id / whole.artifacts[0].file).write_text("rot")
    assert "damaged" in site.profctl("export", whole.id, status=1).stderr
