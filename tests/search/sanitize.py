"""The tour under compute-sanitizer: `PYTHONPATH=tests python -m search.sanitize`."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SANITIZER = [
    "compute-sanitizer",
    # CuPy and torch probe the driver with calls that are meant to fail.
    *("--report-api-errors", "no"),
    *("--show-backtrace", "device"),
    # Many processes start at once, and each imports torch before its first CUDA call.
    *("--launch-timeout", "600", "--max-connections", "64"),
    *("--error-exitcode", "1"),
]
TOOLS = {
    "memcheck": ["--padding", "1024"],
    "racecheck": ["--num-cuda-barriers", "32"],  # conv/tiled/ring.cuh has 24.
    "initcheck": [],
    "synccheck": ["--num-cuda-barriers", "2048"],  # With 32, or its own guess, it overflows.
}
PREFIX = "========= "


def tour(command, share, shares, limit):
    """The output of one process, and whether it ended in time and without a complaint."""
    command = [*command, sys.executable, "-m", "search.touring", "gpu", str(share), str(shares)]
    command += [f"--tool={tool}" for tool in TOOLS if tool in command]
    # Each array is then an allocation of its own, with bounds that the tools know.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            log.write(f"\nStopped: after {limit} s\n")
        log.seek(0)
        return log.read(), process.wait() == 0


def distinct_reports(log):
    """Counts them by their first lines, less addresses and thread numbers."""
    own = (
        line.removeprefix(PREFIX.strip()) for line in log.splitlines() if line.startswith("=====")
    )
    text = re.sub(r"\+?0x[0-9a-f]+|\(\d+,\d+,\d+\)| \[\d+ hazards?\]", "", "\n".join(own))
    reports = (each.strip().splitlines() for each in re.split(r"\n(?= \S)", text))
    return Counter(
        "\n      ".join(line.strip()[-150:] for line in lines[:3] if line.strip())
        for lines in reports
        if lines and not re.search("^COMPUTE-SANITIZER|SUMMARY", lines[0])
    )


def summarize(name, outcomes, folder):
    logs, clean = zip(*outcomes, strict=True)
    log = "\n".join(logs)
    (folder / f"{name}.log").write_text(log)
    started, passed = (set(re.findall(f"{word}: (.*)", log)) for word in ("Started", "Passed"))
    verdict = "clean" if all(clean) else f"{clean.count(False)} of {len(clean)} processes NOT clean"
    print(f"{name}: {verdict}; {len(passed)} cases right, {log.count('Stopped:')} time-outs")
    if started - passed:
        print("  failed or unfinished:", sorted(started - passed))
    for report, count in distinct_reports(log).most_common(6):
        print(f"  {count} x {report}")
    if not all(clean) and (not started or "Traceback" in log):
        print(log[max(0, log.find("Traceback")) :][:1000])
    return all(clean)


def main():
    parser = argparse.ArgumentParser("search.sanitize", description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--limit", type=float, default=45, help="seconds, for each tool")
    parser.add_argument("--processes", type=int, default=min(16, os.cpu_count()))
    parser.add_argument("--logs", type=Path, help="a folder; by default a temporary one")
    options, start = parser.parse_args(), time.monotonic()
    folder = options.logs or Path(tempfile.mkdtemp(prefix="sanitizer_"))
    folder.mkdir(parents=True, exist_ok=True)

    with ThreadPoolExecutor(max(options.processes, len(TOOLS))) as pool:

        def launch(command, shares, limit):
            return pool.map(lambda share: tour(command, share, shares, limit), range(shares))

        # This run compiles the kernels, but for those that a tool gets changed.
        clean = [summarize("plain", launch([], options.processes, 2 * options.limit), folder)]
        print(f"Compiled after {time.monotonic() - start:.0f} s", flush=True)
        shares = max(1, options.processes // len(options.tools))
        runs = {
            tool: launch([*SANITIZER, "--tool", tool, *TOOLS[tool]], shares, options.limit)
            for tool in options.tools
        }
        clean += [summarize(tool, outcomes, folder) for tool, outcomes in runs.items()]
    print(f"{time.monotonic() - start:.0f} s in all; the logs are in {folder}")
    return not all(clean)


if __name__ == "__main__":
    raise SystemExit(main())
