"""The kinds of plan: each kernel family, and each way of working that is compiled into it."""

from planning import kernels_of

from cupy_fused import _plan

# The cases are layers of real numbers.
FAMILIES = [each for each in _plan.FAMILIES if not each.file.startswith(("filter/", "steps/"))]

# A switch is two kinds, on and off. Any other field is followed by the texts that it may contain.
_SWITCHES = {
    "Tiled": "measures measures_sums normalizes leaves_table spans_samples resident_weights "
    "flushes splits pack_rounds unbroken_output phases_outermost staggers phased uneven sums",
    "Sliding": "measures flushes skew phased uneven sums",
    "Rolling": "measures phased uneven sums",
    "Direct": "measures phased sums",
    "Rows": "centred many_channels across_blocks across_warps remembered_runs early_runs",
    "Statistics": "pooled across_channels",
    "Apply": "across_channels long_lines",
    "Sums": "pooled across_channels stores_products",
    "Correction": "centred",
    "RowGradients": "centred across_blocks surplus remembered_runs stores_sums stores_products",
    "Gather": "across_channels sums",
    "WeightDirect": "sums_dense sums_shifted",
    "WeightTiled": "sums_dense sums_shifted",
    "WeightCopied": "sums_dense sums_shifted",
    "WeightStaged": "sums_dense sums_shifted",
    "WeightDepthwise": "sums_dense sums_shifted",
    "WeightMerge": "packed",
    "Pool": "across_channels slides",
    "Spread": "across_channels aligns_corners",
    "Lines": "across_channels turns",
}
_TEXTS = [
    ("Tiled", "core", "Wgmma Mma"),
    ("Tiled", "loader", "whole_slabs=True whole_slabs=False unbroken=True unbroken=False"),
    ("Tiled", "loader", "channels_last=True channels_last=False"),
    ("Tiled", "loader", "maps_weights=True maps_weights=False"),
    ("Tiled", "epilogue", "channels_last=True channels_last=False"),
    ("Tiled", "epilogue", "operands=0 operands=1 operands=2 has_long_steps=True"),
    ("Tiled", "epilogue", "PoolEpilogue PlainEpilogue"),
    ("Tiled", "shrink", "positions windows some softmax layer rms rows=2"),
    ("Sliding", "shrink", "positions windows"),
    ("Rolling", "shrink", "positions windows"),
    *((family, "aside", "Node") for family in ("Tiled", "Sliding", "Direct")),
    ("Tiled", "operands", "Split Tf32 kHalf kBfloat"),
    ("Tiled", "rank", "1 2 3"),
    ("Tiled", "width", "64 128 256"),
    ("Tiled", "crews", "2"),
    ("Tiled", "channel_blocks", "2"),
    ("Tiled", "position_blocks", "2"),
    ("Tiled", "bundle", "1 2 3 4"),
    ("Tiled", "phase_spacing", "1 2"),
    ("Sliding", "rank", "1 2 3"),
    ("Sliding", "real", "float double"),
    ("Rolling", "rank", "1 2 3"),
    ("Rolling", "row_stride", "1 2"),
    ("Rolling", "group_inputs", "1 2 4"),
    ("Rolling", "group_outputs", "1 2 4"),
    ("Rolling", "index", "int long"),
    ("Direct", "real", "float double"),
    ("Rows", "real", "float double"),
    ("Finalize", "group_threads", "1 32 256"),
    ("Pool", "kind", "Max Winner Sum Mean"),
    ("Spread", "kind", "kNearest kLinear FromLinear FromMax FromMean"),
    ("Lines", "kind", "kSum kMax Min Logsumexp Softmax LayerNorm RmsNorm"),
    ("WeightDirect", "lanes", "1 32"),
    ("WeightTiled", "operands", "Split Tf32 kHalf kBfloat"),
    ("WeightCopied", "operands", "kHalf kBfloat"),
    ("WeightStaged", "producers", "1 2"),
    ("WeightStaged", "dense_load", "kNotAtAll kByConversion kCarefully true false"),
    ("WeightMerge", "run", "1 4"),
    *(
        (family, "index", "int long")
        for family in ("Tiled", "Sliding", "Direct", "Rows", "Apply", "Sums", "WeightTiled")
    ),
]


def _tests():
    for family in FAMILIES:
        yield family.__name__, family.__name__, lambda _: True
    for family, fields in _SWITCHES.items():
        for field in fields.split():
            yield f"{family} with {field}", family, lambda k, f=field: getattr(k, f)
            yield f"{family} without {field}", family, lambda k, f=field: not getattr(k, f)
    for family, field, texts in _TEXTS:
        for text in texts.split():
            name = f"{family} with {field} {text}"
            yield name, family, lambda k, f=field, t=text: t in str(getattr(k, f))


KINDS = {name: (family, holds) for name, family, holds in _tests()}


def kernels_in(plans):
    return {kernel for plan in plans for kernel in kernels_of(plan)}


def kinds_of(kernels):
    return {
        name
        for name, (family, holds) in KINDS.items()
        if any(type(kernel).__name__ == family and holds(kernel) for kernel in kernels)
    }
