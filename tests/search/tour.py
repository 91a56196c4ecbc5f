"""A few cases that reach every core and kernel family of real layers, for the sanitizers."""

from .cases import Case, Layer


def _case(operator, shape, mode, **fields):
    sizes = shape[2 : len(shape) - len(fields.get("row", ()))]
    layer = Layer(operator, len(sizes), shape[1], mode, **{"small_card": True} | fields)
    return Case(layer, shape[0], sizes)


def _conv(core, mode, shape, out_channels, taps, stride=1, transposed=False, **fields):
    rank = len(taps)
    return _case(
        f"conv{'_transpose' * transposed}{rank}d",
        shape,
        mode,
        core=core,
        out_channels=out_channels,
        taps=taps,
        stride=(stride,) * rank,
        dilation=(1,) * rank,
        padding=((1, 1),) * rank,
        output_padding=(0,) * rank * transposed,
        **fields,
    )


_LAST = {"x_view": "channels_last", "result_view": "channels_last"}
_ALL_LAST = _LAST | {"other_view": "channels_last"}
_HELD = {"post": ("gelu", "group_norm"), "holds_norm": True}
_SUMS = {"pre": ("batch_norm",), "gradients": "all"}

TOUR = {
    "wgmma, resident weights": _conv("wgmma", "tf32", (2, 16, 50, 62), 40, (3, 3), post=("relu",)),
    "wgmma, streamed weights": _conv(
        "wgmma", "float32", (2, 266, 150), 72, (3,), pre=("batch_norm",), post=("add whole",)
    ),
    "wgmma, held norm": _conv("wgmma", "float16", (4, 16, 19, 21), 24, (3, 3), **_HELD, **_LAST),
    "wgmma, bundles": _conv("wgmma", "bfloat16", (3, 20, 99), 10, (8,), 4, transposed=True),
    "wgmma, short phases": _conv("wgmma", "tf32", (2, 20, 5, 40), 10, (3, 3), 2, transposed=True),
    "wgmma, phases": _conv("wgmma", "tf32", (2, 20, 5, 40), 10, (8, 4), 4, transposed=True),
    "wgmma, sums of gradients": _conv(
        "wgmma", "tf32", (2, 22, 150), 24, (3,), pre=("batch_norm",), gradients="all"
    ),
    "wgmma, unlike phases in buffers": _conv(
        "wgmma", "bfloat16", (3, 24, 13, 18), 32, (3, 3), 2, **_SUMS, **_ALL_LAST
    ),
    "wgmma, sums of bundles": _conv("wgmma", "tf32", (2, 12, 9, 70), 16, (3, 3), 2, **_SUMS),
    "wgmma, a held norm's table": _conv(
        "wgmma", "tf32", (4, 8, 19, 21), 24, (3, 3), gradients="all", **_HELD
    ),
    "rolling, unlike phases": _conv(
        "sliding", "float16", (2, 24, 13, 18), 24, (5, 5), 2, groups=24, **_SUMS, **_ALL_LAST
    ),
    "sliding, unlike phases": _conv(
        "sliding", "float32", (2, 6, 13, 38), 6, (3, 3), 2, groups=6, **_SUMS
    ),
    "gathered sums": _conv(
        "mma", "tf32", (2, 8, 9, 37), 8, (3, 3), padding_mode="reflect", **_SUMS
    ),
    "wgmma, pool": _conv(
        "wgmma", "tf32", (2, 8, 9, 70), 22, (3, 3), post=("max_pool halves",), shrinks=True
    ),
    "wgmma, softmax": _conv(
        "wgmma", "tf32", (2, 8, 9, 70), 72, (3, 3), post=("softmax channels",), shrinks=True
    ),
    "wgmma, copy engine": _conv(
        "wgmma", "bfloat16", (3, 40, 3, 90), 72, (3, 3), post=("add whole",), **_ALL_LAST
    ),
    "wgmma, split sums": _conv(
        "wgmma", "tf32", (1, 256, 5, 6), 72, (3, 3), small_card=False, **_ALL_LAST
    ),
    "mma, streamed weights": _conv("mma", "tf32", (2, 36, 3, 9, 10), 40, (3, 3, 3), 2),
    "mma, held norm": _conv(
        "mma", "float16", (4, 11, 13, 15), 24, (3, 3), small_card=False, **_HELD
    ),
    "sliding": _conv(
        "sliding", "float32", (2, 6, 19, 37), 6, (3, 3), groups=6, post=("instance_norm",)
    ),
    "float64 weights": _conv(
        "sliding",
        "float32",
        (2, 6, 33),
        4,
        (3,),
        2,
        transposed=True,
        groups=2,
        parameter_type="float64",
    ),
    "sliding, channels last": _conv(
        "sliding", "float16", (2, 24, 9, 11), 24, (5, 5), 2, groups=8, **_LAST
    ),
    "rolling": _conv(
        "sliding", "bfloat16", (3, 72, 9, 11), 72, (3, 3), groups=72, post=("batch_norm",), **_LAST
    ),
    "direct, and its gradients": _conv(
        "direct",
        "float64",
        (2, 6, 7, 9),
        10,
        (3, 4),
        groups=2,
        padding_mode="reflect",
        pre=("stored_norm",),
        gradients="all",
    ),
    "weight gradient": _conv(
        "wgmma", "float32", (3, 10, 9, 11), 22, (3, 3), gradients="parameters", result_view="gapped"
    ),
    "weight gradient of halves": _conv(
        "mma", "bfloat16", (3, 16, 77), 24, (3,), 2, gradients="parameters", **_LAST
    ),
    "weight gradient, staged": _conv(
        "wgmma", "tf32", (3, 10, 9, 11), 22, (3, 3), gradients="parameters", result_view="gapped"
    ),
    "weight gradient, copied": _conv(
        "wgmma", "float16", (3, 128, 200), 120, (7,), gradients="parameters", x_view="channels_last"
    ),
    "weight gradient, depthwise": _conv(
        "sliding",
        "float32",
        (2, 20, 9, 11),
        20,
        (3, 3),
        groups=20,
        gradients="parameters",
        **_ALL_LAST,
    ),
    **{
        f"bias of a transposed layer, {name}": _conv(
            core, mode, (3, channels, 9, 11), 24, (3, 4), 2, True, gradients="parameters", **fields
        )
        for name, core, mode, channels, fields in (
            ("direct", "direct", "float32", 3, {}),
            ("tiled", "mma", "tf32", 10, {}),
            ("staged", "wgmma", "tf32", 10, {}),
            ("copied", "wgmma", "bfloat16", 72, _ALL_LAST),
            ("depthwise", "sliding", "float32", 24, {"groups": 24, **_ALL_LAST}),
        )
    },
    "bias of results that no tap reaches": _conv(
        "direct",
        "float32",
        (3, 4, 9, 11),
        6,
        (2, 2),
        3,
        True,
        gradients="parameters",
        result_view="gapped",
    ),
    "rows in warps": _case("rms_norm", (3, 7, 201), "float16", row=(201,), x_view="misaligned"),
    "rows in blocks": _case("layer_norm", (2, 2, 4100), "float32", row=(4100,), post=("silu",)),
    "rows in teams": _case("layer_norm", (2, 2, 60_004), "float32", row=(60_004,)),
    "gradients of rows in warps": _case(
        "layer_norm", (9, 7, 50), "float16", row=(50,), gradients="all"
    ),
    "gradients of rows in blocks": _case(
        "rms_norm", (8, 2, 4100), "float32", row=(4100,), gradients="all"
    ),
    "gradients of rows in teams": _case(
        "layer_norm", (2, 2, 70_004), "float32", row=(70_004,), gradients="all"
    ),
    "group norm, and its gradients": _case(
        "group_norm", (3, 6, 404), "float32", groups=2, gradients="all"
    ),
    "steps that change the shape": _case(
        "group_norm",
        (2, 40, 7, 12),
        "float32",
        groups=2,
        pre=("max_pool overlaps", "upsample linear", "softmax channels"),
    ),
    "instance norm": _case("instance_norm", (3, 5, 33), "float32"),
    "batch norm, channels last": _case("batch_norm", (5, 12, 33, 31), "bfloat16", **_LAST),
}
