"""`make exits`: jobs end and fork in every way during captures, and must do so as with no agent.

Their status, their stderr and what their exit handlers print are compared.
"""

import argparse
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.exits import kinds
from tests.exits.bench import Bench
from tests.support.forking import ForkServer
from tests.support.site import JOBS, Site, job_environment

KINDS = 400
"""Later exits repeat these at other moments, and need no new run without an agent."""


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="exits")
    parser.add_argument("--forks", type=int, default=1000, help="forks in C")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="how many run at once")
    parser.add_argument("--device", default="cpu", help="of the jobs' tensors, such as cuda")
    parser.add_argument("--only", type=int, nargs="+", help="run these of the exits, by number")
    return parser.parse_args(argv)


def one_exit(bench, number, arguments):
    """Returns its recorder, the phase that it met, and whether it ended as with no agent."""
    kind = kinds.random_kind(random.Random(f"{arguments.seed} {number % KINDS}"), arguments.device)
    moment = kinds.random_moment(random.Random(f"{arguments.seed} moment {number}"))
    expected, (ending, phase) = bench.reference(kind), bench.trial(kind, moment)
    # With torch, Python 3.11 aborts by itself in a child whose last thread returns.
    is_undefined = "thread state already initialized" in expected.stderr
    is_same = (ending == expected or is_undefined) and isinstance(ending.status, int)
    if not is_same:
        print(
            f"Exit {number}: {kind}, {moment}\n  {ending}\n  with no agent {expected}", flush=True
        )
    if (number + 1) % 100 == 0:
        print(f"{number + 1:,} exits", flush=True)
    return moment.recorder, phase, is_same


def main(argv=None):
    arguments, site = parse(argv), Site()
    site.fork_server = ForkServer(JOBS, job_environment())
    try:
        bench, numbers = Bench(site, arguments.device), arguments.only or range(arguments.count)
        with ThreadPoolExecutor(arguments.jobs) as pool:
            results = list(pool.map(lambda number: one_exit(bench, number, arguments), numbers))
        for (recorder, phase), count in sorted(Counter(each[:2] for each in results).items()):
            print(f"{recorder:7} {phase:10} {count:5,}")
        different = sum(not is_same for *_, is_same in results)
        print(
            f"{different:,} of {len(results):,} exits differ from those with no agent", flush=True
        )
        statuses = bench.c_forks(arguments.forks, arguments.seed) if arguments.forks else {}
        failed = arguments.forks - statuses.get("0", 0)
        print(f"{failed:,} of {arguments.forks:,} children forked in C hung or failed: {statuses}")
        return int(bool(different or failed))
    finally:
        site.close()
        site.fork_server.close()


if __name__ == "__main__":
    sys.exit(main())
