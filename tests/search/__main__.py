"""A long search. From the checkout: `PYTHONPATH=tests python -m search gpu --seed 1`."""

import argparse
import os
import time
from collections import Counter

from .kinds import KINDS
from .workers import reports

PLACES = ("gpu", "emulated", "numpy", "planned")


def parse():
    parser = argparse.ArgumentParser("search", description=__doc__)
    add = parser.add_argument
    add("place", choices=PLACES, help="'planned' only counts kernels and plan kinds")
    add("--seed", type=int, default=0)
    add("--layers", type=int, default=150)
    add("--cases", type=int, default=15, help="for each layer")
    add("--spares", type=int, default=1000, help="further layers, run only for a missing kind")
    add("--degenerate", action="store_true", help="also axes of one element")
    add("--replay", metavar="CASE", help="only this case, as a failure printed it")
    add("--processes", type=int, default=min(16, os.cpu_count()))
    add("--seconds", type=float, default=float("inf"), help="start no layer after so many")
    add("--patience", type=float, default=90, help="seconds after which a case counts as hung")
    return parser.parse_args()


def jobs(options, missing, deadline):
    if options.replay:
        yield {"place": options.place, "text": options.replay}
        return
    for index in range(options.layers + options.spares):
        spare = index >= options.layers
        if time.monotonic() > deadline or (spare and not missing):
            return
        yield {
            "place": options.place,
            "seed": options.seed,
            "index": index,
            "count": options.cases,
            "degenerate": options.degenerate,
            "wanted": frozenset(missing) if spare else None,
        }


def main():
    options, start = parse(), time.monotonic()
    missing, kernels, cases, failures = set(KINDS), set(), 0, 0
    queue = jobs(options, missing, start + options.seconds)
    for report in reports(queue, options.processes, options.patience):
        cases += 1
        kernels |= report.kernels
        missing -= report.kinds
        if report.failure:
            failures += 1
            print(f'FAILED --replay "{report.case}"\n{report.failure}', flush=True)
        elif cases % 500 == 0:
            print(f"{cases} cases after {time.monotonic() - start:.0f} s", flush=True)
    print(f"{cases} cases in {time.monotonic() - start:.0f} s, {failures} failed")
    print(f"{len(kernels)} kernels:", dict(Counter(name for name, _ in kernels).most_common()))
    if not options.replay:
        print(f"{len(KINDS) - len(missing)} of {len(KINDS)} plan kinds; missed:", sorted(missing))
    return failures > 0


if __name__ == "__main__":
    raise SystemExit(main())
