"""A short search among generated calls, and the tour under AddressSanitizer."""

import subprocess
import sys
from pathlib import Path

import pytest
from emulator.compiler import sanitizing_environment
from search.cases import SORTS, cases_of_layer
from search.jobs import run
from search.kinds import FAMILIES
from search.tour import TOUR
from search.touring import CHANGES, read_for
from search.workers import reports

from cupy_fused._plan import sources

TESTS = Path(__file__).parent


def assert_right(place, cases):
    *_, last = run(place, cases)
    assert not last.failure, f'--replay "{last.case}"\n{last.failure}'


@pytest.mark.parametrize("index", range(len(SORTS)))
def test_generated_calls(index):
    assert_right("numpy", cases_of_layer(index, 1, count=3, degenerate=True))
    assert_right("emulated", cases_of_layer(index, 0, count=4))


def test_tour_reaches_every_family_and_core():
    reached = {
        kind for case in TOUR.values() for each in run("planned", [case]) for kind in each.kinds
    }
    assert reached >= {family.__name__ for family in FAMILIES}
    assert reached >= {"Tiled with core Wgmma", "Tiled with core Mma", "Tiled with normalizes"}
    assert reached >= {"Tiled with splits", "Tiled with epilogue operands=1"}
    assert reached >= {"Rows with across_blocks", "Rows with across_warps"}


@pytest.mark.parametrize("share", range(2))
def test_tour_under_address_sanitizer(share):
    command = [sys.executable, "-m", "search.touring", "emulated", str(share), "2"]
    environment = sanitizing_environment() | {"PYTHONPATH": str(TESTS)}
    done = subprocess.run(
        command, cwd=TESTS.parent, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Passed") == len(list(TOUR)[share::2])


def test_search_goes_on_after_a_failure():
    good = repr(TOUR["rows in warps"])
    texts = good.replace("float16", "float15"), good
    jobs = ({"place": "numpy", "text": text} for text in texts)
    found = [(each.case, "float15" in each.failure) for each in reports(jobs, 1, patience=300)]
    assert found == [(texts[0], True), (good, False)]


@pytest.mark.parametrize("tool", CHANGES)
def test_a_sanitizers_changes_still_find_their_lines(tool):
    def read(file):
        return (sources.ROOT / file).read_text("utf-8")

    assert all(read_for(tool, read, file) != read(file) for file in CHANGES[tool])
