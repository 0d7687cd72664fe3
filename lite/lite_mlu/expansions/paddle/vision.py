"""Pooling, normalization and resampling."""

from typing import Any

import numpy as np

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from lite_mlu.expansions.paddle.products import padding
from mlu_sim.dtypes import FLOAT32
from mlu_sim.errors import Error
from mlu_sim.index import ceil_div


@imports("pool2d", "max_pool2d_with_index")
def pool2d(g: Emitter, op: PaddleCall) -> Value:
    x, sizes = op.channels_first(op["X"]), op.numbers("ksize")
    kind = "Max" if op.get("pooling_type", "max") == "max" else "Average"
    if op.get("global_pooling") or (op.get("adaptive") and sizes == [1, 1]):
        return op.own_layout(g(f"Global{kind}Pool", x))
    if op.get("adaptive"):
        for axis, count in enumerate(sizes, 2):
            x = _adaptive(g, x, axis, count, kind)
        return op.own_layout(x)
    window: dict[str, Any] = {"strides": op.get("strides", [1, 1]), **padding(op)}
    if "pads" in window:  # a window that is larger than the input covers what there is
        padded = [n + sum(window["pads"][i::2]) for i, n in enumerate(x.shape[2:])]
        sizes = (
            list(map(min, sizes, padded)) if op.get("exclusive", True) or kind == "Max" else sizes
        )
    if kind == "Average":
        window["count_include_pad"] = int(not op.get("exclusive", True))
    ceil_mode = int(op.get("ceil_mode", False))
    out = g(f"{kind}Pool", x, kernel_shape=sizes, ceil_mode=ceil_mode, **window)
    if ceil_mode and "pads" in window:  # Paddle keeps a last window that covers only padding
        axes = zip(padded, sizes, window["strides"], out.shape[2:], strict=True)
        empty = [ceil_div(n - taps, stride) + 1 - have for n, taps, stride, have in axes]
        value = (
            np.finfo(FLOAT32).min if kind == "Max" else np.nan if op.get("exclusive", True) else 0
        )
        out = g("Pad", out, [0] * 6 + empty, value) if any(empty) else out
    return op.own_layout(out)


def _adaptive(g: Emitter, x: Value, axis: int, count: int, kind: str) -> Value:
    """Pool one axis down to `count` windows, which differ in length unless that divides it."""
    length = x.shape[axis]
    if length % count == 0:
        window = [length // count if i == axis else 1 for i in (2, 3)]
        return g(f"{kind}Pool", x, kernel_shape=window, strides=window)
    starts, ends = (
        np.arange(count) * length // count,
        ceil_div(np.arange(1, count + 1) * length, count),
    )
    positions = starts[:, None] + np.arange((ends - starts).max())
    windows = g("Gather", x, np.minimum(positions, ends[:, None] - 1), axis=axis)
    if kind == "Max":
        return g("ReduceMax", windows, [axis + 1], keepdims=0)
    shares = (positions < ends[:, None]) / (ends - starts)[:, None]
    weights = shares.reshape(shares.shape + (1,) * (3 - axis)).astype(x.dtype)
    return g("ReduceSum", g("Mul", windows, weights), [axis + 1], keepdims=0)


def _affine(op: PaddleCall, x: Value, size: int) -> list[Any]:
    defaults = {"Scale": np.ones(size, x.dtype), "Bias": np.zeros(size, x.dtype)}
    return [op.optional(slot) or default for slot, default in defaults.items()]


@imports("batch_norm", "sync_batch_norm")
def batch_norm(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    x = op.channels_first(op["X"])
    statistics = {"MeanOut": op["Mean"], "VarianceOut": op["Variance"]}
    parameters = [*_affine(op, x, x.shape[1]), *statistics.values()]
    out = g("BatchNormalization", x, *parameters, epsilon=op.get("epsilon", 1e-5))
    return {"Y": op.own_layout(out), **statistics}


@imports("instance_norm", "group_norm")
def instance_norm(g: Emitter, op: PaddleCall) -> Value:
    x, epsilon = op.channels_first(op["X"]), op.get("epsilon", 1e-5)
    parameters = _affine(op, x, x.shape[1])
    if op.type == "instance_norm":
        return op.own_layout(g("InstanceNormalization", x, *parameters, epsilon=epsilon))
    return op.own_layout(
        g("GroupNormalization", x, *parameters, epsilon=epsilon, num_groups=op.get("groups"))
    )


@imports("layer_norm")
def layer_norm(g: Emitter, op: PaddleCall) -> Value:
    x, axis = op["X"], op.get("begin_norm_axis", 1)
    shape = x.shape[axis:]
    parameters = (g("Reshape", vector, shape) for vector in _affine(op, x, int(np.prod(shape))))
    return g("LayerNormalization", x, *parameters, axis=axis, epsilon=op.get("epsilon", 1e-5))


@imports("affine_channel")
def affine_channel(g: Emitter, op: PaddleCall) -> Value:
    shape = [-1] + [1] * (0 if op.nhwc else op["X"].rank - 2)
    return g(
        "Add", g("Mul", op["X"], g("Reshape", op["Scale"], shape)), g("Reshape", op["Bias"], shape)
    )


@imports("lrn")
def lrn(g: Emitter, op: PaddleCall) -> Value:
    size = op.get("n", 5)  # ONNX divides alpha by it, and Paddle does not
    settings = {
        "alpha": op.get("alpha", 1e-4) * size,
        "beta": op.get("beta", 0.75),
        "bias": op.get("k", 2.0),
    }
    return op.own_layout(g("LRN", op.channels_first(op["X"]), size=size, **settings))


@imports("norm")
def l2_normalize(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    squares = g("ReduceSumSquare", op["X"], [op.get("axis", 1)])
    norm = g("Sqrt", g("Add", squares, op.get("epsilon", 1e-10)))
    return {"Out": g("Div", op["X"], norm), "Norm": norm}


@imports("p_norm")
def p_norm(g: Emitter, op: PaddleCall) -> Value:
    x, order = g("Abs", op["X"]), op.get("porder", 2.0)
    axes, keeps = (
        None if op.get("asvector") else [op.get("axis", -1)],
        int(op.get("keepdim", False)),
    )
    if np.isinf(order):
        return g("ReduceMax" if order > 0 else "ReduceMin", x, axes, keepdims=keeps)
    if order == 0:
        return g("ReduceSum", g("Sign", x), axes, keepdims=keeps)
    return g("Pow", g("ReduceSum", g("Pow", x, order), axes, keepdims=keeps), 1 / order)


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
