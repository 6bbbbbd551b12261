"""`make exam`: scores the first finding on every exam job. Run it on an idle machine."""

import argparse
import json
import shutil
import statistics
from pathlib import Path

from profd.trace import load, summarize
from profd.trace._analysis.slices import State
from tests.exam.sitting import MIN_BUSY, count_gpus, flaw, load_cases, mark, run
from tests.simulator import environment
from tests.support.site import Site

MIN_RIGHT, MAX_MEDIAN_ERROR, MAX_IDLE_ERROR = 0.9, 0.1, 0.05


def choose_device():
    """The variables that put a job on the device, and how many devices there are."""
    if gpus := count_gpus():
        print(f"On real GPUs ({gpus}). The jobs are sized for an H100.\n")
        return {"EXAM_WIDTH": "2560"}, gpus
    print("On the simulator.\n")
    return environment(slower=2, devices=2), 2


def sit(site, name, case, folder, device_env):
    """Keeps the capture, with the job's own times beside it."""
    slow_ms, capture_id, busy, past_id = run(site, name, device_env=device_env, past=True)
    fixed_ms = None if case.healthy else run(site, name, fixed=True, device_env=device_env).step_ms
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(site.settings.store / capture_id, folder)
    if past_id:
        shutil.copytree(site.settings.store / past_id, folder / "past")
    if busy is not None:
        (folder / "busy").write_text(str(busy))
    (folder / "times").write_text(json.dumps([slow_ms, fixed_ms]))


def judge(name, case, folder):
    slow_ms, fixed_ms = json.loads((folder / "times").read_text())
    busy = float((folder / "busy").read_text()) if (folder / "busy").exists() else None
    findings = summarize(load(folder)).findings
    result = mark(case, findings, slow_ms, fixed_ms)
    real = "healthy" if case.healthy else f"real {1 - fixed_ms / slow_ms:4.0%}"
    if busy is not None:
        real = f"busy {busy:4.0%}  {real:9}"
    said = "no finding"
    for first in findings[:1]:
        function = (first.where or "").partition(" (")[0].rpartition(".")[2]
        said = f"said {first.saves_ms / slow_ms:4.0%}  {first.cause} {function}"
    print(f"{'ok  ' if result.right else 'MISS'} {name:30} {slow_ms:7.1f} ms  {real:9}  {said}")
    past = summarize(load(folder / "past"))
    causes = [each.cause for each in past.findings[:1]]
    if case.healthy:
        result = result._replace(past_agrees=not causes)
    elif findings and case.ranks == 1 and (busy is None or busy < MIN_BUSY):
        result = result._replace(past_agrees=causes == [findings[0].cause])
    if result.past_agrees is False:
        print(f"     `--last` said {causes[0] if causes else past.verdict.headline}")
    if busy is not None and case.ranks == 1:
        seen = sum(line.states.get(State.BUSY.value, 0) for line in past.lines)
        result = result._replace(idle_error=busy - seen / sum(line.step_ms for line in past.lines))
    return result._replace(flaw=flaw(case, slow_ms, fixed_ms, busy))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="jobs, or their modules [all]")
    parser.add_argument(
        "--device", action="store_true", help="sit the CUDA jobs, on a GPU or else the simulator"
    )
    parser.add_argument("--keep", type=Path, help="a folder for the captures")
    parser.add_argument("--reuse", action="store_true", help="run only jobs that it lacks")
    options = parser.parse_args()
    cases = {
        name: case
        for name, case in load_cases(options.device).items()
        if not options.names or {name, case.build.__module__.split(".")[-1]} & {*options.names}
    }
    device_env = {}
    if options.device:
        device_env, devices = choose_device()
        for name in [name for name, case in cases.items() if case.ranks > devices]:
            print(f"skip {name:30} needs {cases.pop(name).ranks} GPUs")
    site, marks = Site(), {}
    try:
        site.client.info()
        for name, case in cases.items():
            folder = (options.keep or site.root / "kept") / name
            if not (options.reuse and (folder / "times").exists()):
                sit(site, name, case, folder, device_env)
            marks[name] = judge(name, case, folder)
    finally:
        site.close()
    slow = [marks[name] for name in marks if not cases[name].healthy]
    blamed = [name for name in marks if cases[name].healthy and not marks[name].right]
    right = sum(each.right for each in slow)
    error = statistics.median([each.error for each in slow if each.right] or [0])
    print(f"\nRight on {right} of {len(slow)} slow jobs.")
    print(f"Blamed {len(blamed)} of {len(marks) - len(slow)} healthy jobs.")
    print(f"Where it was right, the gain was off by {error:.1%} of the step in the median.")
    agreed = [each.past_agrees for each in slow if each.past_agrees is not None]
    if agreed:
        where = " whose device waits" if options.device else ""
        print(
            f"`--last` named the window's cause on {sum(agreed)} of {len(agreed)} lone jobs{where}."
        )
    in_past = [name for name in marks if cases[name].healthy and not marks[name].past_agrees]
    print(f"`--last` blamed {len(in_past)} healthy jobs.")
    if errors := [each.idle_error for each in marks.values() if each.idle_error is not None]:
        near, worst = sum(abs(each) <= MAX_IDLE_ERROR for each in errors), max(errors, key=abs)
        print(f"Its idle share was right on {near} of {len(errors)} ({worst:+.0%} at worst).")
    flawed = [name for name in marks if marks[name].flaw]
    for name in flawed:
        print(f"FLAWED {name}: {marks[name].flaw}.")
    too_few = right < MIN_RIGHT * len(slow) or sum(agreed) < MIN_RIGHT * len(agreed)
    return too_few or bool(blamed or in_past or flawed) or error > MAX_MEDIAN_ERROR


if __name__ == "__main__":
    raise SystemExit(main())
