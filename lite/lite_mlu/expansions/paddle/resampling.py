"""Operators that change the pixels of an image: resizing, shuffling and padding."""

import numpy as np

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from mlu_sim.dtypes import FLOAT32
from mlu_sim.errors import Error


@imports(*(f"{name}_interp{v}" for name in ("nearest", "bilinear", "bicubic") for v in ("", "_v2")))
def interpolate(g: Emitter, op: PaddleCall) -> Value:
    x, method = op.channels_first(op["X"]), op.type.partition("_")[0]
    sizes, scales = op.numbers("", "SizeTensor", "OutSize"), op.numbers("scale", "Scale")
    scaled = not sizes and bool(scales) and min(scales) > 0
    if scaled:
        sizes = [int(n * np.float32(s)) for n, s in zip(x.shape[2:], (scales * 2)[:2], strict=True)]
    sizes = sizes or [op.get("out_h", -1), op.get("out_w", -1)]
    corners = op.get("align_corners", True)
    centred = method == "bicubic" or (method == "bilinear" and op.get("align_mode", 1) == 0)
    own_ratio = scaled and op.type.endswith("_v2") and not corners
    for axis, size in enumerate(sizes, 2):
        if method == "bicubic" and size == 1 and not corners:  # Paddle then samples at -0.5
            first, second = (g("Gather", x, [min(i, x.shape[axis] - 1)], axis=axis) for i in (0, 1))
            x, own_ratio = g("Add", first, g("Mul", g("Sub", first, second), 3 / 32)), False
    settings = {
        "mode": {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}[method],
        "coordinate_transformation_mode": "align_corners"
        if corners
        else "pytorch_half_pixel"
        if centred
        else "asymmetric",
        "nearest_mode": "round_prefer_ceil" if corners else "floor",
    }
    if own_ratio:  # otherwise the ratio is that of the sizes, which were rounded down
        return op.own_layout(
            g("Resize", x, None, np.array([1, 1, *(scales * 2)[:2]], FLOAT32), **settings)
        )
    return op.own_layout(g("Resize", x, None, None, [*x.shape[:2], *sizes], **settings))


@imports("pixel_shuffle")
def pixel_shuffle(g: Emitter, op: PaddleCall) -> Value:
    x = op.channels_first(op["X"])
    return op.own_layout(g("DepthToSpace", x, blocksize=op.get("upscale_factor"), mode="CRD"))


@imports("shuffle_channel")
def shuffle_channel(g: Emitter, op: PaddleCall) -> Value:
    x = op.channels_first(op["X"])
    grouped = g("Reshape", x, [0, op.get("group", 1), -1, *x.shape[2:]])
    return op.own_layout(g("Reshape", g("Transpose", grouped, perm=[0, 2, 1, 3, 4]), x.shape))


@imports("grid_sampler")
def grid_sampler(g: Emitter, op: PaddleCall) -> Value:
    mode = op.get("mode", "bilinear").removeprefix("bi")
    corners, edges = int(op.get("align_corners", True)), op.get("padding_mode", "zeros")
    return g(
        "GridSample", op["X"], op["Grid"], mode=mode, padding_mode=edges, align_corners=corners
    )


@imports("pad", "pad2d", "pad3d")
def pad(g: Emitter, op: PaddleCall) -> Value:
    x, pads = op["X"], op.numbers("paddings", "Paddings")
    pairs = list(zip(pads[::2], pads[1::2], strict=True))
    if op.type != "pad":
        pixels = pairs[::-1] if op.type == "pad3d" else pairs
        pairs = [(0, 0), *pixels, (0, 0)] if op.nhwc else [(0, 0), (0, 0), *pixels]
    if len(pairs) != x.rank:
        raise Error(f"It has pads for {len(pairs)} axes, and the input has {x.rank}.")
    mode = {"replicate": "edge", "circular": "wrap"}.get(op.get("mode"), op.get("mode", "constant"))
    value = op.number("pad_value", op.get("value", 0))
    return g("Pad", x, [n for side in zip(*pairs, strict=True) for n in side], value, mode=mode)
