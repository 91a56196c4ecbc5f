"""Runs a share of the tour in this process, which a sanitizer watches from outside."""

import argparse
from functools import partial

import torch

from cupy_fused._plan import sources
from cupy_fused._runtime import modules, nvrtc

from .jobs import run
from .tour import TOUR

# The same order of events, in a form that racecheck can follow; see docs/testing.md.
FOR_RACECHECK = {
    "conv/tiled/ring.cuh": {
        "if (ptx::lane_index() == 0) {": "{",
        "8 / Config::kCrews": "256 / Config::kCrews",
        "if (ptx::lane_index() < 2) {": "for (int rank = 0; rank < 2; ++rank) {",
        "(slot), ptx::lane_index())": "(slot), rank)",
        "(index), 4);": "(index), 128);",
    },
    "grad/slots.cuh": {
        "if (ptx::lane_index() == 0) {": "{",
        "producer_warps);": "32 * producer_warps);",
        "consumer_warps);": "32 * consumer_warps);",
    },
    "conv/tiled/stage.cuh": {
        "kArrivals = 4;": "kArrivals = 128;",
        "put(own.target(p), limbs);": "if (!Settings::kUnbroken || own.target(p) != "
        "16 * args.tiling.staged_positions) put(own.target(p), limbs);",
    },
}

# Initcheck does not count the copy engine's stores, so the threads make them all.
FOR_INITCHECK = {"conv/tiled/buffers.cuh": {"outputs.size() < kPositions": "true"}}
CHANGES = {"racecheck": FOR_RACECHECK, "initcheck": FOR_INITCHECK}


def read_for(tool, read, file):
    text = read(file)
    for old, new in CHANGES.get(tool, {}).get(file, {}).items():
        assert old in text, f"{file} no longer has {old}"
        text = text.replace(old, new)
    return text


def main():
    parser = argparse.ArgumentParser("search.touring", description=__doc__)
    parser.add_argument("place", choices=("gpu", "emulated"))
    parser.add_argument("share", type=int, help="counted from 0")
    parser.add_argument("shares", type=int)
    parser.add_argument("--tool", help="the sanitizer that watches")
    options = parser.parse_args()
    torch.set_num_threads(1)
    on_card, failed = options.place == "gpu", False
    if on_card:
        sources.read = partial(read_for, options.tool, sources.read)
        sources.text_of.cache_clear()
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
