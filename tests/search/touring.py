"""Runs a share of the tour in this process, which a sanitizer watches from outside."""

import argparse
import re
from functools import partial

import torch

from cupy_fused._plan import sources
from cupy_fused._runtime import modules, nvrtc

from .jobs import run
from .tour import TOUR

# The same order of events, in a form that racecheck can follow; see docs/testing.md.
FOR_RACECHECK = {
    "conv/ring.cuh": {
        "if (ptx::lane_index() == 0) {": "{",
        "8 / kTeams);": "256 / kTeams);",
        "(index), 4);": "(index), 128);",
    },
    "conv/stage.cuh": {
        "put(own.target(p), planes);": "if (!Config::kUnbrokenInput || own.target(p) != "
        "16 * args.tiling.staged_positions) put(own.target(p), planes);"
    },
}


def text_with_line_marks(file, changes):
    """As `sources.text_of`, so that a report names the file and the line."""
    seen = set()

    def expand(name):
        if name in seen:
            return
        seen.add(name)
        yield f'#line 1 "{name}"'
        text = (sources.ROOT / name).read_text()
        for old, new in changes.get(name, {}).items():
            assert old in text, f"{name} no longer has {old}"
            text = text.replace(old, new)
        for number, line in enumerate(text.splitlines(), 1):
            if included := re.fullmatch('#include "(.+)"', line):
                yield from expand(included[1])
                yield f'#line {number + 1} "{name}"'
            else:
                yield line.removeprefix("#pragma once")

    return "\n".join(expand(file))


def main():
    parser = argparse.ArgumentParser("search.touring", description=__doc__)
    parser.add_argument("place", choices=("gpu", "emulated"))
    parser.add_argument("share", type=int, help="counted from 0")
    parser.add_argument("shares", type=int)
    parser.add_argument("--racecheck", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    on_card, failed = options.place == "gpu", False
    if on_card:
        changes = FOR_RACECHECK if options.racecheck else {}
        sources.text_of = partial(text_with_line_marks, changes=changes)
        nvrtc.OPTIONS += ("-lineinfo",)
        modules.module_of.cache_clear()
    for name in list(TOUR)[options.share :: options.shares]:
        print(f"Started: {name}", flush=True)
        *_, report = run(options.place, [TOUR[name]], bare=on_card)
        print(
            f"Failed: {name}\n{report.failure}" if report.failure else f"Passed: {name}", flush=True
        )
        failed |= bool(report.failure)
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
