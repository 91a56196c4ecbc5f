"""Worker processes. One that fails, dies or hangs is replaced, and the search goes on.

A fault on a card spoils its whole CUDA context, and one in the emulator may end the process.
"""

import multiprocessing
import time
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NamedTuple


class Report(NamedTuple):
    """A worker sends one as it starts a case, and one as it ends it."""

    case: str
    ended: bool = False
    failure: str = ""
    kernels: frozenset = frozenset()
    kinds: frozenset = frozenset()


def reports(jobs, processes, patience):
    """Yields those of ended cases. `jobs` is advanced only when a worker is free."""
    busy, idle = {}, []
    try:
        while True:
            while len(busy) < processes and (job := next(jobs, None)):
                worker = idle.pop() if idle else _Worker()
                worker.begin(job)
                busy[worker.pipe] = worker
            if not busy:
                return
            ready = wait(list(busy), timeout=1)
            for pipe, worker in list(busy.items()):
                if pipe not in ready and time.monotonic() - worker.heard < patience:
                    continue
                report = worker.next_report()
                if report is None:
                    idle.append(busy.pop(pipe))
                elif report.failure:
                    busy.pop(pipe).stop()
                if report and report.ended:
                    yield report
    finally:
        for worker in (*busy.values(), *idle):
            worker.process.kill()


class _Worker:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end,), daemon=True)
        self.process.start()
        other_end.close()

    def begin(self, job):
        self.case, self.heard = repr(job), time.monotonic()
        self.pipe.send(job)

    def next_report(self):
        """None at the end of a job."""
        if not self.pipe.poll():
            return Report(self.case, True, "It did not finish in time.")
        try:
            report = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return Report(self.case, True, f"Its process ended with code {self.process.exitcode}.")
        self.case, self.heard = report and report.case, time.monotonic()
        return report

    def stop(self):
        self.process.kill()
        self.process.join()


def _serve(pipe):
    from .jobs import work  # Only workers spend the seconds that importing torch takes.

    with suppress(EOFError):
        while job := pipe.recv():
            for report in work(**job):
                pipe.send(report)
            pipe.send(None)
