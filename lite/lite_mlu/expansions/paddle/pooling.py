"""Pooling."""

from typing import Any

import numpy as np

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from lite_mlu.expansions.paddle.products import padding
from mlu_sim.dtypes import FLOAT32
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
