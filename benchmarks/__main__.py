import pkgutil
import sys
from importlib import import_module
from pathlib import Path

NAMES = [
    module.name.removeprefix("bench_")
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if module.name.startswith("bench_")
]


def main(chosen: list[str]) -> None:
    if unknown := set(chosen) - set(NAMES):
        sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from {', '.join(NAMES)}.")
    print("| Measure | profd | Baseline | Result | Target | |\n|---|---|---|---|---|---|")
    for name in chosen or NAMES:
        for row in import_module(f"benchmarks.bench_{name}").measure():
            print(row, flush=True)


main(sys.argv[1:])
