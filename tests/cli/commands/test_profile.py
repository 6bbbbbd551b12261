"""`profctl profile` with real commands."""

import fcntl
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import termios

import pytest

from profd.client import Options, profile
from profd.model import Invalid, State
from tests.support.cluster import TORCHRUN
from tests.support.site import JOBS, PATIENCE_S, PROFCTL, eventually, named, spans_of
from tests.support.terminal import in_terminal

HELD_BYTES = 200 << 20
COUNTS_SIGNALS = """if True:
    import os, signal, sys
    wanted = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    print("ready", os.getpid(), flush=True)
    while (number := signal.sigwait(wanted)) != signal.SIGTERM:
        print("got", int(number), flush=True)
    sys.exit(5)
"""


def script(name, *args):
    return [sys.executable, str(JOBS / "whole_runs.py"), name, *args]


def profiled(site, command, *flags, status=0, **options):
    done = site.profctl("profile", "--json", *flags, "--", *command, status=status, **options)
    return json.loads(done.stdout), done.stderr


def started(site, command, *flags, **options):
    return site.start([*PROFCTL, "profile", *flags, "--", *command], agent=False, **options)


def capture_of(site, pid):
    """The first capture of this process that has been stored."""

    def stored():
        found = site.client.captures()
        return [c for c in found if c.targets[0].pid == pid and c.state.has_result]

    return eventually(stored)[0]


def seconds(answer, kind):
    return sum(each["seconds"] for each in answer["activities"] if each["kind"] == kind)


def places(answer):
    return " ".join(finding["where"] or "" for finding in answer["findings"])


def test_a_short_script_gives_findings_and_an_account_up_to_its_exit(shared_site, tmp_path):
    answer, stderr = profiled(shared_site, script("short"), "-o", tmp_path / "t.json")
    assert (answer["exit_status"], answer["problem"], answer["postmortem"]) == (0, "", None)
    assert stderr == "done\n" and "upload" in places(answer)
    [process], [target] = answer["processes"], answer["targets"]
    assert sum(each["seconds"] for each in answer["activities"]) == pytest.approx(process["wall_s"])
    # Sleeps last at least as long as they are told to.
    assert seconds(answer, "startup") > 0.5 and seconds(answer, "training") > 0
    assert any("save_checkpoint" in each["where"] for each in answer["activities"])
    assert target["state"] == "complete" and target["last_step"] == 7
    assert answer["peak_bytes"] > HELD_BYTES and answer["device_peak_bytes"] is None
    assert len(named(spans_of(tmp_path / "t.json"), "aten::linear")) == target["steps"]
    assert shared_site.client.capture("last").id == answer["id"]
    assert [c.id for c in shared_site.client.captures() if c.targets[0].pid == target["pid"]] == [
        answer["id"]
    ]


@pytest.mark.parametrize("name", ["quick", "quick_child"])
def test_steps_that_are_over_at_once_are_still_seen_under_a_wrapper(shared_site, name):
    earlier = [sys.executable, "-c", "from profd import agent; agent.step(), agent.step()"]
    line = f"{shlex.join(earlier)}; {shlex.join(script(name))}; exit 0"
    answer, _ = profiled(shared_site, ["bash", "-c", line])
    assert len(answer["processes"]) == 1 and "1 earlier process " in answer["notes"][0]
    [target] = answer["targets"]
    assert (target["state"], target["last_step"]) == ("complete", 199)
    assert seconds(answer, "training") > 0 and answer["verdict"]


def test_the_warm_up_is_not_what_is_diagnosed(shared_site):
    answer, _ = profiled(shared_site, script("warms_up"))
    assert answer["targets"][0]["first_step"] >= 6
    assert "upload" in places(answer) and "warm_up" not in places(answer)


def test_a_long_run_has_a_window_and_ctrl_c_prints_what_there_is(shared_site):
    job = started(shared_site, script("until_told"), "--shapes", "--pa", "3")
    pid = job.expect("ready")
    capture_of(shared_site, pid)
    os.killpg(job.pid, signal.SIGINT)
    text = "\n".join(job.remaining_lines())
    assert job.process.wait() == 130
    assert all(words in text for words in ("from Kineto", "Verdict", "trained for", "Peak memory"))
    assert "Post-mortem" not in text and job.stderr.endswith("ended with status 130.\n")


def test_a_job_that_raises_gets_its_findings_and_its_post_mortem(shared_site):
    job = started(shared_site, script("raises"))
    findings, _, postmortem = "\n".join(job.remaining_lines()).partition("Post-mortem")
    assert "upload" in findings and "ValueError: the loss is nan" in postmortem
    assert job.process.wait() == 1 and job.stderr.count("Traceback") == 1
    assert job.stderr.endswith("Error: the command failed with status 1.\n")


def test_the_files_of_a_job_that_died_begin_with_that(shared_site, tmp_path):
    answer = tmp_path / "answer.md"
    assert started(shared_site, script("raises"), "-o", answer).process.wait() == 1
    death, _, steps = answer.read_text().partition("### Its earlier steps")
    assert "ValueError: the loss is nan" in death and "upload" in steps


def test_a_job_that_is_killed_still_has_its_steps_in_the_account(shared_site):
    job = started(shared_site, script("is_killed"), "--json")
    eventually(lambda: [p for p in shared_site.client.processes() if p.recorder])
    job.tell("go")
    answer = json.loads("\n".join(job.remaining_lines()))
    assert job.process.wait() == answer["exit_status"] == 137
    assert answer["postmortem"]["processes"][0]["signal"] == signal.SIGKILL
    assert answer["id"] and seconds(answer, "training") > 0 and answer["peak_bytes"]


def test_the_ranks_of_torchrun_have_the_same_steps(shared_site):
    command = [*TORCHRUN, "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *script("ranks")[1:]]
    answer, _ = profiled(shared_site, command, env={"GLOO_SOCKET_IFNAME": "lo"})
    first, second = answer["targets"]
    assert (first["rank"], second["rank"], first["steps"]) == (0, 1, second["steps"])
    assert first["first_step"] == second["first_step"] and answer["verdict"]
    assert [(p["rank"], bool(p["activities"])) for p in answer["processes"]] == [(0, 1), (1, 1)]


@pytest.mark.sim
def test_a_job_on_a_device_has_its_kernels_and_its_peak(sim_site):
    job = started(sim_site, script("until_told", "cuda"), "--json", env=sim_site.job_env)
    [pid] = eventually(lambda: [p.pid for p in sim_site.client.processes() if p.step])
    capture_of(sim_site, pid)
    job.process.stdin.close()
    answer = json.loads("\n".join(job.remaining_lines()))
    assert (answer["exit_status"], answer["targets"][0]["recorder"]) == (0, "kineto")
    assert sim_site.client.summary(answer["id"]).ranks[0].device and answer["device_peak_bytes"]


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (["sh", "-c", "exit 7"], 7, "failed with status 7, and took no step"),
        (["true"], 1, "No agent reported from under it"),
        ([sys.executable, "-c", "exit(4)"], 4, "failed with status 4, and took no step"),
        (["train.py"], 127, "write `python` before it"),
    ],
)
def test_a_command_that_takes_no_step_is_an_error(shared_site, command, status, words):
    answer, stderr = profiled(shared_site, command, status=status)
    assert (answer["id"], answer["findings"], answer["activities"]) == (None, [], [])
    assert stderr.splitlines()[-1].startswith("Error: ") and words in stderr.splitlines()[-1]


def test_the_error_quotes_the_output_that_went_to_a_file(shared_site, tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as file:
        command = [*PROFCTL, "profile", "sh", "-c", "echo no data; exit 3"]
        done = subprocess.run(command, env=shared_site.env, stdout=file, stderr=subprocess.PIPE)
    assert (done.returncode, log.read_text()) == (3, "earlier\nno data\n")
    assert b"output:\n  no data\nError" in done.stderr


def test_the_command_keeps_its_streams_files_and_signals(shared_site):
    text = "grep -E 'Sig(Ign|Blk)' /proc/self/status; cat; cat /dev/fd/$0; echo own >&2; exit 7"

    def run(*prefix):
        reader, writer = os.pipe()
        os.write(writer, b"piped\n"), os.close(writer)
        options = {"input": "typed\n", "capture_output": True, "text": True, "pass_fds": [reader]}
        command = [*prefix, "sh", "-c", text, str(reader)]
        done = subprocess.run(command, env=shared_site.env, **options)
        os.close(reader)
        return done.returncode, done.stdout, done.stderr.splitlines()[0]

    assert run(*PROFCTL, "profile", "--") == run()
    test = "test -t 1 && echo terminal"
    assert in_terminal(shared_site, 80, "profile", "sh", "-c", test) == "terminal\r\n"


@pytest.mark.parametrize("sender", ["terminal", "group", "pid"])
def test_each_signal_reaches_the_command_once(shared_site, sender):
    keyboard, terminal = pty.openpty()
    job = started(
        shared_site,
        [sys.executable, "-c", COUNTS_SIGNALS],
        preexec_fn=lambda: fcntl.ioctl(terminal, termios.TIOCSCTTY, 0),
    )
    job.expect("ready")
    if sender == "terminal":
        os.write(keyboard, b"\x03")
    else:
        (os.killpg if sender == "group" else os.kill)(job.pid, signal.SIGINT)
    assert job.expect("got") == signal.SIGINT
    os.kill(job.pid, signal.SIGTERM)  # a second SIGINT would be passed on ahead of it
    assert (job.remaining_lines(), job.process.wait(PATIENCE_S)) == ([], 5)
    os.close(keyboard), os.close(terminal)


def test_the_command_runs_when_there_can_be_no_daemon(site):
    env = {"PROFD_DIR": "/dev/null/run"}
    answer, stderr = profiled(site, ["echo", "ran"], env=env)
    assert (answer["id"], answer["exit_status"]) == (None, 0) and "/dev/null" in answer["problem"]
    warning, ran, error = stderr.splitlines()
    assert (warning[:8], ran) == ("Warning:", "ran") and error.endswith(answer["problem"])


def test_the_command_outlives_the_daemon(site):
    job = started(site, ["sh", "-c", "echo ready; read line; echo finished"])
    job.expect("ready")
    site.kill_daemon()
    job.tell("go")
    assert (job.remaining_lines(), job.process.wait()) == (["finished"], 0)
    assert "no findings. The daemon has gone away" in job.stderr


def test_a_store_that_cannot_be_written_leaves_the_account(site):
    site.client.info()
    site.settings.store.mkdir(exist_ok=True)
    site.settings.store.rename(site.root / "moved")
    site.settings.store.touch()
    answer, _ = profiled(site, script("quick"))
    assert (answer["id"], answer["exit_status"]) == (None, 0) and answer["activities"]
    assert "Cannot write to the store" in answer["problem"]


def test_bad_options_are_refused_before_the_command_runs(shared_site, tmp_path):
    for flags in (["--pa", "0"], ["--last", "3", "--shapes"], ["-o", "none/"], ["--pid", "1"]):
        shared_site.profctl("profile", *flags, "--", "touch", tmp_path / "ran", status=2)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(Invalid, match="is empty"):
        profile([])


def test_a_program_can_do_the_same(shared_site, capfd):
    before, site = signal.getsignal(signal.SIGINT), shared_site
    options = Options(last_steps=4)
    found = profile(script("quick"), options, environment=site.env, settings=site.settings)
    [target] = found.capture.targets
    assert (found.capture.state, target.first_step, target.last_step) == (State.COMPLETE, 196, 199)
    assert found.summary.ranks and found.goodput[0].process.step == 200
    assert signal.getsignal(signal.SIGINT) is before and capfd.readouterr() == ("", "")
