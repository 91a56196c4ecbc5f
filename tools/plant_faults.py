"""Plants one fault at a time in a copy of the checkout, and says which test catches it.

Run from the checkout, with no need for a GPU: `python -m tools.plant_faults [name ...]`.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    suspects: str
    """The files of tests/ to run. All the others would take ten minutes for each fault."""


FAULTS = {
    "dropped group offset": Fault(
        "cuda_src/conv/tiled/stage.cuh", "return tile.group * channels + ", "return ", "conv"
    ),
    "phases that share their moments": Fault(
        "cuda_src/conv/phases.cuh", "+ phase.number :", ":", "phases"
    ),
    "a tap that the phase lacks": Fault(
        "cuda_src/conv/phases.cuh", "|| tap < taps;", "|| true;", "phases"
    ),
    "a phase with the padding of the first": Fault(
        "cuda_src/conv/phases.cuh", "own.first_skip - rounds", "own.first_skip", "phases"
    ),
    "a crew that skips a tile like its own": Fault(
        "cuda_src/conv/tiled/multiply.cuh",
        "skip_tile(index + ptx::block_count())",
        "skip_tile(index)",
        "phases",
    ),
    "an operand of the first phase": Fault(
        "cuda_src/conv/tiled/buffers.cuh", "pixel_shift(tile.phase.place)", "{0, 0, 0}", "phases"
    ),
    "junk in a gradient's sums": Fault(
        "cuda_src/conv/patch.cuh", "if (is_output) {", "{", "carried_sums"
    ),
    "halo one short": Fault(
        "cupy_fused/_plan/conv/tiled.py", "+ cutting.halo\n", "+ cutting.halo - 1\n", "conv"
    ),
    "swapped filter strides": Fault(
        "cuda_src/conv/phases.cuh",
        "tap.y * filter.height_stride + tap.x * filter.width_stride",
        "tap.x * filter.height_stride + tap.y * filter.width_stride",
        "conv",
    ),
    "spare positions in the moments": Fault(
        "cuda_src/conv/direct.cu", "= position < args.positions &&", "=", "conv"
    ),
    "unused load past the weights": Fault(
        "cuda_src/conv/direct.cu",
        "lesser(own.channel + c, geometry.out_channels - 1)",
        "own.channel + c",
        "search",
    ),
    "weights of channels that do not exist": Fault(
        "cuda_src/conv/tiled/packing.cuh", " && first_in + i < geometry.in_channels", "", "conv"
    ),
    "no wait for copied weights": Fault(
        "cuda_src/conv/tiled/stage.cuh", "ptx::wait_for_own_copies();", "", "conv tiled"
    ),
    "bulk copy that no consumer waits for": Fault(
        "cuda_src/conv/tiled/stage.cuh",
        "bytes, filled_barrier(ring.slot));",
        "bytes, emptied_barrier(ring.slot));",
        "tiled conv",
    ),
    "a buffer filled before its store has left": Fault(
        "cuda_src/conv/tiled/buffers.cuh",
        "  wait_for_next_buffer();\n      }\n      ptx::sync_warpgroup",
        "}\n      ptx::sync_warpgroup",
        "tensor_copies",
    ),
    "an operand read before it lands": Fault(
        "cuda_src/conv/tiled/buffers.cuh",
        "ptx::barrier_wait(barrier_of(present), lap);",
        "",
        "tensor_copies",
    ),
    "a slot that a pair's other block still reads": Fault(
        "cuda_src/conv/tiled/ring.cuh", " * (is_paired(args) ? 2 : 1)", "", "tensor_copies"
    ),
    "split sums merged before they arrive": Fault(
        "cuda_src/conv/tiled/merge.cuh", "ptx::sync_cluster();", "", "tensor_copies"
    ),
    "a short phase keeps the first tap's NaN": Fault(
        "cuda_src/conv/tiled/multiply.cuh", "starts_again ? 0 : sums[i]", "sums[i]", "tiled"
    ),
    "non-coherent load of the result": Fault(
        "cupy_fused/_plan/builder.py", " or writes_what_it_reads(arguments)", "", "norm"
    ),
    "parts merged in different units": Fault(
        "cuda_src/common/moments.cuh", "part.squares_in(unit)", "fabs(part.squares)", "magnitudes"
    ),
    "NaN times a zero weight": Fault(
        "cuda_src/conv/tiled/multiply.cuh",
        ": in_chunks(ptx::shared_address(args.shared.zeros));",
        ": input + shift(2 * step) + 1;",
        "known_faults search",
    ),
    "32-bit offset": Fault(
        "cuda_src/conv/tiled/stage.cuh", "const Index line =", "const int line =", "large"
    ),
    "pre applied to padding": Fault(
        "cuda_src/conv/boxes.cuh", "Config::Pre::kEmpty || site.wanted", "true", "sliding"
    ),
    "a strip's last row past the result": Fault(
        "cuda_src/conv/strips.cuh", "lesser(later_rows + 1,", "lesser(later_rows + 2,", "rolling"
    ),
    "spare threads store the last row": Fault(
        "cuda_src/norm/rows.cu",
        "own_row < args.rows ? args.row_length : 0",
        "args.row_length",
        "norm",
    ),
    "biased running variance": Fault(
        "cuda_src/norm/running.cuh", "(total.count - 1)", "total.count", "norm"
    ),
    "rounded means in a merge": Fault(
        "cuda_src/common/moments.cuh",
        " + (b.mean_rest * unit - mean_rest)",
        "",
        "known_faults norm",
    ),
    "missing barrier": Fault(
        "cuda_src/grad/weight_tiled.cu",
        "sums.multiply_box();\n      ptx::sync_block();",
        "sums.multiply_box();",
        "weight_gradient gradients",
    ),
    "flush forgets earlier sums": Fault(
        "cuda_src/grad/weight_tiled.cu", "wanted && !first", "false", "weight_gradient gradients"
    ),
    "a slot is released while it is multiplied": Fault(
        "cuda_src/grad/weight_copied.cu", "wgmma_wait<1>", "wgmma_wait<2>", "weight_gradient"
    ),
    "padding that is not zeroed": Fault(
        "cuda_src/grad/loads.cuh",
        "if (!exists[round]) {",
        "if (kDense && !exists[round]) {",
        "weight_gradient",
    ),
    "columns past the row's end": Fault(
        "cuda_src/grad/weight_depthwise.cu",
        "columns >> p & 1",
        "true",
        "weight_gradient",
    ),
    "a merge without its barrier": Fault(
        "cuda_src/grad/weight_merge.cu", "ptx::sync_block();", "", "weight_gradient"
    ),
    "store past the last tap": Fault(
        "cuda_src/grad/weight_direct.cu", " && tap < args.taps)", ")", "gradients"
    ),
    "a team without a row adds to the sums": Fault(
        "cuda_src/grad/rows.cu", "if (columns.wanted) {", "{", "row_gradients"
    ),
    "products left about the old centre": Fault(
        "cuda_src/grad/tally.cuh", "product -= step * sum;", "", "row_gradients"
    ),
    "surplus before its barrier": Fault(
        "cuda_src/grad/row_memory.cuh", "ptx::sync_block();", "", "row_gradients"
    ),
    "a choice that hides a norm's gradient": Fault(
        "cupy_fused/_plan/norm/functions.py", "mixes=True", "mixes=False", "functions"
    ),
    "padding's gradient one short": Fault(
        "cuda_src/grad/gather.cu", ": before + after;", ": before + after - 1;", "gradients"
    ),
}


def catcher(fault: Fault) -> str | None:
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(".", copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
        file = Path(copy, fault.file)
        text = file.read_text()
        if text.count(fault.right) != 1:
            raise ValueError(f"{fault.file} no longer has one {fault.right!r}")
        file.write_text(text.replace(fault.right, fault.wrong))
        files = [next(Path("tests").rglob(f"test_{name}.py")) for name in fault.suspects.split()]
        command = [sys.executable, "-m", "pytest", "-xv", "-m", "not gpu", "-k", "not numpy"]
        cache = Path(".pytest_cache").resolve()  # With its compiled kernels.
        command += "-o", f"cache_dir={cache}"
        done = subprocess.run([*command, *files], cwd=copy, capture_output=True, text=True)
    # The last test to start is the one that failed, or that crashed the process.
    started = re.findall(
        r"^tests/(\S+::.*?) (?:PASSED|FAILED|SKIPPED|$)", done.stdout, re.MULTILINE
    )
    return started[-1] if done.returncode else None


if __name__ == "__main__":
    names, caught = sys.argv[1:] or list(FAULTS), 0
    for name in names:
        test = catcher(FAULTS[name])
        caught += test is not None
        print(f"{name:40} {test or 'MISSED'}", flush=True)
    print(f"{caught} of {len(names)} caught")
    sys.exit(caught < len(names))
