"""Kills real jobs at random moments, and checks the post-mortem of each. `make kills`."""

import argparse
import os
import random
import resource
import signal
import sys
import time
from contextlib import suppress
from statistics import median

from profd.model import ProfdError
from tests.support.site import Site, eventually

SIGNALS = (*[signal.SIGKILL] * 3, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)


def kill_one(site, rng):
    """The phase that it died in, and the seconds until its post-mortem was whole."""
    job, number = site.job("ring.dense", ready=False), rng.choice(SIGNALS)
    eventually(lambda: any(process.pid == job.pid for process in site.client.processes()))
    phase, window = rng.choice(("starting", "training", "training", "ring", "kineto")), None
    if phase != "starting":
        job.expect("ready")
    if phase in ("ring", "kineto"):
        with suppress(ProfdError):
            window = site.trigger(job, recorder=phase, active_iters=rng.choice((5, 50, 500)))
    time.sleep(rng.uniform(0, 2 if phase == "starting" else 1))
    began = time.monotonic()
    os.kill(job.pid, number)
    job.wait(-number)  # and with nothing on its stderr
    [postmortem] = site.client.postmortems(job.pid)
    seconds, [death] = time.monotonic() - began, postmortem.processes
    assert (
        death.signal == number and number.name in site.profctl("postmortem", postmortem.id).stdout
    )
    if phase != "starting":
        assert death.step and death.where and death.where_age_s is not None, death
        assert death.capture_id, death.notes
        assert site.trace(site.client.capture(death.capture_id)).steps[-1].number == death.step
    assert window is None or site.client.wait(window.id).state.final
    job.kill()
    return phase, seconds, window and site.client.capture(window.id).state.value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in set(SIGNALS) - {signal.SIGKILL}:  # jobs would inherit what nohup ignores
        signal.signal(number, signal.SIG_DFL)
    site, rng, times = Site(), random.Random(options.seed), []
    try:
        site.client.info()
        for index in range(options.kills):
            phase, seconds, window = kill_one(site, rng)
            print(index, phase, f"{seconds:.2f} s", window or "", flush=True)
            times.append(seconds)
    finally:
        site.close()
    print(
        f"All {len(times)} are readable, after {median(times):.2f} s, and {max(times):.2f} at most."
    )
    sys.exit(max(times) > 2)


if __name__ == "__main__":
    main()
