"""Compiles the kernels of many calls side by side, before the first of them runs."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

from .._plan import Kernel, Launch
from .execute import plan_of
from .gpu import card_of, cupy, using
from .modules import function_of
from .prepared import Prepared
from .progress import progress_bar


def compile_ahead(calls: Iterable[Prepared], device: int) -> None:
    """Plans the next call while the kernels of earlier ones compile. NVRTC releases the GIL."""
    card, driver = card_of(device), cupy.cuda.driver
    with using(device), progress_bar("compiling", "kernels") as bar:
        pool = ThreadPoolExecutor(os.cpu_count(), "", _join, (device, driver.ctxGetCurrent()))
        try:
            compiling: dict[Kernel, Future[object]] = {}
            for call in calls:
                for stage in plan_of(call, card).stages:
                    if isinstance(stage, Launch) and stage.kernel not in compiling:
                        kernel = stage.kernel
                        compiling[kernel] = pool.submit(function_of, kernel, device, card)
            bar.total = len(compiling)
            for done in as_completed(compiling.values()):
                done.result()
                bar.update()
        finally:
            pool.shutdown(cancel_futures=True)


def _join(device: int, context: int) -> None:
    """A module is loaded into the context of the thread that compiles it."""
    if context:
        cupy.cuda.driver.ctxSetCurrent(context)
    else:
        cupy.cuda.runtime.setDevice(device)
