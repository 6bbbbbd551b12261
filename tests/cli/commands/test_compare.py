import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from profd import host
from tests.support.planted import unpacked
from tests.support.site import JOBS, PROFCTL, eventually

JOB = JOBS / "compared.py"


def job(*options, script=JOB, launcher=()):
    return shlex.join(map(str, (sys.executable, *launcher, script, *options)))


def loop(*options):
    return job(*options, script=JOBS / "compared_loop.py")


def test_an_edit_in_another_checkout_is_found_with_its_line_and_fails_the_gate(site):
    (site.root / "branch").mkdir()
    text = "# moves every line\n" + JOB.read_text().replace("sleep(args.audit)", "sleep(0.03)")
    (edited := site.root / "branch/compared.py").write_text(text)
    a, b = (
        job("--seed", 1, "--workers", 1),
        job("--seed", 1, "--workers", 1, "--scaled", script=edited),
    )
    found = site.json("compare", "--fail-if-slower", "5%", a, b, status=4)
    assert (
        found["significance"] == "change" and 0.05 < found["low"] < found["change"] < found["high"]
    )
    line = text.splitlines().index("        time.sleep(0.03)") + 1
    assert found["lines"][0]["where"] == f"audit ({edited}:{line})"
    assert found["results_agree"] and found["losses"]["agreement"] == "identical"
    assert not found["throughput"] and not found["one_at_a_time"]
    assert [each["name"] for each in found["memory"]] == ["resident"]
    assert not site.settings.directory.exists()  # the user's daemon knows nothing of it


def test_a_larger_batch_is_judged_by_its_samples_and_computes_something_else(site):
    a, b = job("--seed", 1, "--steps", 150), job("--seed", 1, "--batch", 64, "--audit", 0.01)
    done = site.profctl("compare", "--fail-if-slower", "0%", "-o", "both.html", a, b)
    page = b"".join(unpacked((site.root / "both.html").read_bytes()))
    assert b"B takes more samples a second" in page
    said = " ".join(done.stdout.split())
    assert "B takes more samples a second" in said and "8 → 64 samples a step" in said
    assert "The losses part at step 0, so B computes something else." in said


def test_ranks_take_turns_together_and_an_unseeded_job_is_not_called_different(site):
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", 2)
    found = site.json("compare", job("--audit", 0.04, launcher=torchrun), job(launcher=torchrun))
    assert found["significance"] == "change" and found["high"] < 0 and not found["one_at_a_time"]
    assert found["results_agree"] is None and found["losses"]["agreement"] == "unrepeatable"
    assert "audit" in found["lines"][0]["where"]


def test_commands_that_cannot_run_side_by_side_run_one_at_a_time(site):
    both = ("--lock", site.root.name, "--steps", 16)
    found = site.json("compare", loop(*both), loop(*both, "--step", 0.1))
    assert found["one_at_a_time"] and "B failed beside A" in found["warnings"][0]
    assert found["significance"] == "change" and found["a"]["launches"] >= 4
    assert found["results_agree"] is None and found["losses"]["agreement"] == "unseen"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_or_file_is_left_however_profctl_ends(site, number):
    pids, command = site.root / "pids", loop("--detach", site.root / "pids")
    (folder := site.root / "tmp").mkdir()
    running = subprocess.Popen(
        [*PROFCTL, "compare", command, command],
        env={**site.env, "TMPDIR": str(folder)},
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    with running:
        eventually(lambda: pids.exists() and len(pids.read_text().split()) == 4)
        family = [each.pid for each in psutil.Process(running.pid).children(recursive=True)]
        assert set(map(int, pids.read_text().split())) < set(family)
        assert any(map(host.is_stopped, family))
        os.killpg(running.pid, number)
        assert b"Traceback" not in running.stderr.read()
    eventually(lambda: not any(map(host.is_alive, family)))
    assert not list(folder.glob("profd-*"))


@pytest.mark.parametrize(
    ("command", "options", "said"),
    [
        (
            "echo one; printf 'two \\033[1m'; exit 3",
            (),
            "status 3. The end of its output:\n  one\n  two \\x1b[1m",
        ),
        ("no-such-program", (), "not found"),
        ("true", (), "A ended without taking a step."),
        ("echo loading; sleep 100", ("--timeout", "3s"), "had taken no step when the time was up"),
        (loop("--steps", 2), (), "A ended after only 2 steps."),
    ],
)
def test_a_command_that_cannot_be_timed_gets_a_clear_error(site, command, options, said):
    assert said in site.profctl("compare", *options, command, "true", status=1).stderr


def test_no_file_of_the_users_folder_passes_for_a_module(site):
    (site.root / "click.py").write_text("raise SystemExit('imported')")
    done = subprocess.run(
        [Path(sys.executable).with_name("profctl"), "compare", "true", "true"],
        env=site.env,
        cwd=site.root,
        capture_output=True,
        text=True,
    )
    assert "A ended without taking a step." in done.stderr


@pytest.mark.parametrize("words", [(" ", "b"), ("a", "b", "--warmup=0"), ("a", "b", "--timeout=0")])
def test_bad_options_are_refused(site, words):
    assert "Error: " in site.profctl("compare", *words, status=2).stderr


@pytest.mark.sim
@pytest.mark.parametrize("kernels", [1, 300])
def test_a_device_job_is_timed_on_the_device_while_the_host_runs_ahead(sim_site, kernels):
    """The call of a single kernel is rarely sampled, and then no other line may be blamed."""
    variables = shlex.join(
        f"{name}={value}" for name, value in sim_site.job_env.items() if name != "PYTHONPATH"
    )
    a, b = (
        f"env {variables} " + job("--seed", 1, "--device", "cuda", "--kernels", kernels, *rest)
        for rest in (
            ("--kernel-cycles", 60_000_000, "--audit", 0.005),
            ("--kernel-cycles", 120_000_000),
        )
    )
    found = sim_site.json("compare", a, b)
    assert found["significance"] == "change" and found["change"] > 0.3
    line = JOB.read_text().partition("torch.cuda._sleep")[0].count("\n") + 1
    allowed = (f"compared.py:{line})", *["(not sampled)"] * (kernels == 1))
    assert found["lines"][0]["where"].endswith(allowed), found["lines"]
    assert "peak on cuda:0" in [each["name"] for each in found["memory"]]
