"""Prints a line for each seed, and then the scores. It fails below 95%."""

import argparse
import sys
from collections import Counter
from statistics import median

from tests.faults import peer, scoring
from tests.simulator.site import SimulatedSite
from tests.support.site import Site

TARGET = 0.95


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="seeds to run [0 to 99]")
    parser.add_argument("--first", type=int, default=0, help="the first of 100 seeds")
    parser.add_argument("--nccl", action="store_true", help="on the simulator, and not on gloo")
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + 100)
    site, scores, times = (SimulatedSite if options.nccl else Site)(), Counter(), []
    try:
        server = scoring.start_server(site)
        for seed in seeds:
            result = scoring.run(site, server, seed)
            kind, truth = result.fault["kind"], [result.fault["rank"]]
            answers = {
                "profd": result.answer["culprits"],
                "profd, dumps": scoring.from_dumps(result.dumps),
                "fr_trace": peer.culprits(result.dumps),
            }
            for tool, blamed in answers.items():
                grade = "right" if blamed == truth else "among" if truth[0] in blamed else "wrong"
                scores.update([(tool, grade if blamed else "none"), (tool, kind, blamed == truth)])
            scores["line"] += (
                result.is_right and result.fault["function"] in result.answer["finding"]
            )
            scores["with dumps"] += any(result.dumps.iterdir())
            times.append(result.seconds)
            print(seed, kind, truth, answers, f"{result.seconds:.2f} s", result.fault["detail"])
            if not result.is_right or options.seeds:
                print("   ", result.answer["finding"])
            sys.stdout.flush()
    finally:
        site.close()
    kinds = sorted({key[1] for key in scores if len(key) == 3})
    for tool in answers:
        grades = (f"{scores[tool, grade]} {grade}" for grade in ("right", "among", "wrong", "none"))
        by_kind = (f"{kind} {scores[tool, kind, True]}" for kind in kinds)
        print(f"{tool}: {', '.join(grades)} ({', '.join(by_kind)})")
    print(
        f"{scores['with dumps']} of {len(seeds)} left dumps. {scores['line']} named the function."
    )
    print(f"The command took {median(times):.2f} s at the median, and {max(times):.2f} s at most.")
    sys.exit(scores["profd", "right"] < TARGET * len(seeds))


main()
