"""On a torch that profd was not tested on, the agent uses what passes its check, and no more."""

import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import profd.agent
from profd.agent._process.pytorch import features, symbols
from profd.model import NoAgent, Selector
from profd.trace import Kind
from tests.support.other_torch import ILLEGAL_INSTRUCTION, OtherTorch
from tests.support.site import JOBS, PATIENCE_S, ROOT, eventually

FAILED = "profd's check on torch 2.99.0 failed"


@pytest.fixture
def newer(tmp_path):
    return OtherTorch(tmp_path / "newer")


def process(site, job):
    [found] = eventually(lambda: [each for each in site.client.processes() if each.pid == job.pid])
    return found


def checked(site, job):
    eventually(lambda: process(site, job).build_check == "done")
    return process(site, job)


def warnings(site, job):
    checks = site.json("doctor", "--pid", job.pid)["checks"]
    return [each["detail"] for each in checks if each["status"] != "ok" and each["check"] != "disk"]


def notes(site, job, **options):
    capture = site.capture(job, active_iters=2, **options)
    assert site.counts(capture)["aten::addmm"] == 4
    return capture.targets[0].recorder, capture.targets[0].notes


def has_past_steps(site, job):
    goal = job.ask("step") + 5
    eventually(lambda: job.ask("step") > goal)
    return site.capture(job, last_steps=3).targets[0].steps == 3


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [("2.6.0", True), ("2.13.0+cpu", True), ("2.5.1", False), ("2.99.0", False)]
    + [(each, False) for each in ("2.14.0a0+git1234567", "2.14.0.dev20260801+cu130", "nightly")],
)
def test_only_a_release_in_the_tested_range_needs_no_check(version, is_tested):
    assert symbols.is_tested(version) is is_tested


def test_a_tested_torch_does_not_pay_for_loading_the_check(site):
    code = "import sys, torch, profd.agent.auto; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], env=site.env, text=True).split()
    assert [name for name in loaded if "agent._checks." in name] == ["profd.agent._checks.startup"]


def test_a_newer_torch_gets_every_feature_and_the_job_notices_no_check(site, newer):
    site.client.info()
    job = site.job("watchful.train", env=newer.env)
    status = checked(site, job)
    assert (status.switched_off, status.inline_reason, status.recorder) == ((), "", "auto")
    assert notes(site, job) == ("ring", ()) and notes(site, job, shapes=True) == ("kineto", ())
    assert has_past_steps(site, job) and warnings(site, job) == []
    assert job.ask("children") == []
    job.finish()

    # The result is kept, so the next job records from its first line. It can start no check.
    code = "import sys; sys.frozen = True; import torch; print('ready', flush=True); input()"
    (second := site.start([sys.executable, "-c", code], env=newer.env)).expect("ready")
    assert (process(site, second).recorder, process(site, second).switched_off) == ("auto", ())


def test_a_changed_layout_costs_only_the_flight_recorder(site, newer, tmp_path):
    """This agent expects a callback's fields in another order. Unchecked, it crashes the job."""
    clients = tmp_path / "clients"
    agent = shutil.copytree(Path(profd.agent.__file__).parent, clients / "profd/agent")
    source = agent / "_recorders/ring/ring.cpp"
    text = re.sub(r"(  NoContext \(\*start.*\n.*\n)(.*probability;\n)", r"\2\1", source.read_text())
    source.write_text(re.sub(r"(?<=callback = \{)([^,]+, [^,]+), ([^,]+)", r"\2, \1", text))
    built = runpy.run_path(shutil.copy(ROOT / "clients/compile_ring.py", clients))["compile_ring"]()
    assert built.suffix == ".so", built.read_text()
    boot = str(agent / "_boot")
    program = [sys.executable, JOBS / "watchful.py", "train"]
    unchecked = site.start(program, agent=False, env={"PYTHONPATH": boot})

    paths = f"{boot}:{newer.env['PYTHONPATH']}"
    job = site.start(program, agent=False, env={**newer.env, "PYTHONPATH": paths})
    job.expect("ready")
    assert unchecked.process.wait(PATIENCE_S) == -signal.SIGSEGV
    status = checked(site, job)
    assert (status.recorder, status.switched_off, status.inline_reason) == ("", (), "")
    why = f"{FAILED} (it crashed: Segmentation fault)"
    assert notes(site, job) == ("kineto", (f"Switched off, as {why}: {features.RING}.",))
    assert warnings(site, job) == [f"There is no flight recorder, so --last does not work: {why}."]
    with pytest.raises(NoAgent, match=FAILED):
        site.trigger(job, last_steps=1)
    job.finish()


def test_a_hand_off_that_would_crash_and_a_renamed_attribute_cost_only_themselves(site, newer):
    newer.patch(symbols.JOIN.names[0], ILLEGAL_INSTRUCTION)
    newer.edit("utils/data/dataloader.py", "_num_yielded", "_batches_given")
    job = site.job("watchful.train", env=newer.env)
    crashed = f"{FAILED} (it crashed: Illegal instruction)"
    off = (
        f"Switched off, as {crashed}: {features.SHARED_CALLBACK}.",
        f"Switched off, as {FAILED} (a wait went unnoticed): {features.LOADER_WAITS}.",
    )
    assert checked(site, job).switched_off == off
    assert notes(site, job) == ("ring", off) and has_past_steps(site, job)
    recorder, (inline, *others) = notes(site, job, shapes=True)
    assert (recorder, tuple(others)) == ("kineto", off)
    assert "paused the job" in inline and crashed in inline
    said = " ".join(warnings(site, job))
    assert all(each in said for each in (*off, "A capture pauses the job"))
    job.finish()


@pytest.mark.sim
def test_a_first_trigger_on_a_newer_cuda_build_waits_for_the_check_and_has_no_pause(
    sim_site, newer
):
    paths = f"{newer.env['PYTHONPATH']}:{ROOT}"
    job = sim_site.job("gpu.trains", env={**newer.env, "PYTHONPATH": paths})
    eventually(lambda: process(sim_site, job).step)
    while (done := sim_site.profctl("trigger", "--pid", job.pid, status=None)).returncode:
        assert "profd is checking what works on torch 2.99.0" in done.stderr  # on a busy machine
    [capture] = sim_site.client.captures()
    assert any(sim_site.trace(capture).spans(Kind.DEVICE))
    # Whether the steps just afterwards are slower depends on the machine's other work.
    assert [note for note in capture.targets[0].notes if not note.startswith("Steps took")] == []
    assert has_past_steps(sim_site, job) and warnings(sim_site, job) == []
    job.finish()


@pytest.mark.long
def test_a_changed_profiler_leaves_the_flight_recorder(site, newer):
    rename = "\nraw = torch._C._autograd\nraw._start = vars(raw).pop('_enable_profiler')\n"
    newer.edit("profiler/__init__.py", "\n__all__ = [", f"\nimport torch{rename}__all__ = [")
    job = site.job("watchful.train", env=newer.env)
    assert features.KINETO in " ".join(checked(site, job).switched_off)
    assert notes(site, job)[0] == "ring" and has_past_steps(site, job)
    with pytest.raises(NoAgent, match=f"Kineto is switched off, as {FAILED}"):
        site.trigger(job, shapes=True)
    job.finish()


@pytest.mark.long
def test_ranks_share_one_check_and_then_have_their_collectives_read(site, newer):
    site.client.info()
    mark = f"\nopen('{site.root}/imported', 'a').write('.')\n__version__ ="
    newer.edit("version.py", "\n__version__ =", mark)
    jobs = site.ranks("deaths.waiting", env={**newer.env, "PROFD_JOB": "bert"})
    assert [checked(site, job).switched_off for job in jobs] == [(), ()]
    records = eventually(lambda: site.client.stacks(Selector(jobs=("bert",))))
    assert {call.name for each in records for call in each.collectives.calls} >= {"all_reduce"}
    assert (site.root / "imported").read_text() == "..."  # two ranks, and one check
