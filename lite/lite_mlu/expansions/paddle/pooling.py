"""Pooling."""

import math
from dataclasses import dataclass

import numpy as np

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from lite_mlu.expansions.paddle.products import padding
from mlu_sim import limits
from mlu_sim.dtypes import FLOAT32, Array, Shape
from mlu_sim.errors import Error
from mlu_sim.isa.index import ceil_div


@dataclass(frozen=True)
class _Windows:
    """Along one axis, as Paddle's kernel sees them. Its padding is only that before the input."""

    size: int
    taps: int
    stride: int
    before: int
    count: int

    @property
    def starts(self) -> Array:
        return np.arange(self.count) * self.stride - self.before

    @property
    def inside(self) -> Array:
        """How many pixels each covers. Paddle lets this be negative beyond the input."""
        return np.asarray((self.starts + self.taps).clip(max=self.size) - self.starts.clip(0))

    @property
    def padded(self) -> Array:
        return np.asarray(np.minimum(self.taps, self.size + self.before - self.starts))


@imports("pool2d", "max_pool2d_with_index")
def pool2d(g: Emitter, op: PaddleCall) -> Value:
    x = op.channels_first(op["X"])
    sizes = op.ints("ksize")
    kind = "Max" if op.choice("pooling_type", "max", "avg") == "max" else "Average"
    adaptive, exclusive = op.get("adaptive", False), op.get("exclusive", True)
    whole = op.get("global_pooling", False) or (adaptive and sizes == [1, 1])
    if whole or adaptive:
        op.ignore("strides", "paddings", "padding_algorithm", "ceil_mode")
    if whole:
        return op.own_layout(g(f"Global{kind}Pool", x))
    if adaptive:
        for axis, count in enumerate(sizes, 2):
            x = _adaptive(g, x, axis, count, kind)
        return op.own_layout(x)
    axes = _windows(op, x.shape[2:], sizes)
    limits.check_tensor("The result", [axis.count for axis in axes], x.dtype.itemsize)
    if kind == "Max":
        return op.own_layout(_pooled(g, "MaxPool", x, axes, empty=float(np.finfo(FLOAT32).min)))
    return op.own_layout(_averaged(g, x, axes, exclusive))


def _windows(op: PaddleCall, pixels: Shape, taps: list[int]) -> list[_Windows]:
    strides = op.ints("strides") or [1, 1]
    pads = padding(op, pixels, taps, strides)
    rounds_up = op.get("ceil_mode", False)
    if op.ints("dilations") not in ([], [1, 1]):
        raise Error("lite-mlu does not implement a pool with dilations.")
    axes = []
    for i, (size, length, stride) in enumerate(zip(pixels, taps, strides, strict=True)):
        slack = size + pads[i] + pads[2 + i] - length + (stride - 1) * rounds_up
        axes.append(_Windows(size, length, stride, pads[i], math.trunc(slack / stride) + 1))
    return axes


def _pooled(
    g: Emitter, kind: str, x: Value, axes: list[_Windows], empty: float, **attributes: int
) -> Value:
    """Windows that cover only padding, which ONNX does not have, give `empty`."""
    filled = [np.flatnonzero(axis.inside > 0) for axis in axes]
    if not all(map(len, filled)):
        return g("Expand", np.array(empty, x.dtype), [*x.shape[:2], *(a.count for a in axes)])
    firsts = [int(axis.starts[own[0]]) for axis, own in zip(axes, filled, strict=True)]
    ends = [int(axis.starts[own[-1]]) + axis.taps for axis, own in zip(axes, filled, strict=True)]
    if max(firsts) > 0:
        x = g("Slice", x, [max(first, 0) for first in firsts], x.shape[2:], [2, 3])
    pads = [max(-first, 0) for first in firsts]
    pads += [max(end - axis.size, 0) for axis, end in zip(axes, ends, strict=True)]
    taps = [axis.taps for axis in axes]
    strides = [axis.stride for axis in axes]
    out = g(kind, x, kernel_shape=taps, strides=strides, pads=pads, **attributes)
    before = [int(own[0]) for own in filled]
    after = [a.count - n - have for a, n, have in zip(axes, before, out.shape[2:], strict=True)]
    return g("Pad", out, [0, 0, *before, 0, 0, *after], empty) if any(before + after) else out


def _averaged(g: Emitter, x: Value, axes: list[_Windows], exclusive: bool) -> Value:
    """ONNX's average of the pixels, or of whole windows, times a correction to Paddle's count."""
    counted = [
        axis.inside.clip(0) if exclusive else np.full(axis.count, axis.taps) for axis in axes
    ]
    wanted = [axis.inside if exclusive else axis.padded for axis in axes]
    out = _pooled(g, "AveragePool", x, axes, empty=0.0, count_include_pad=int(not exclusive))
    with np.errstate(all="ignore"):
        correction = np.outer(*counted) / np.outer(*wanted)
    return out if (correction == 1).all() else g("Mul", out, correction.astype(x.dtype))


def _adaptive(g: Emitter, x: Value, axis: int, count: int, kind: str) -> Value:
    """Pool one axis down to `count` windows, which differ in length unless that divides it."""
    length = x.shape[axis]
    if length % count == 0:
        window = [length // count if i == axis else 1 for i in (2, 3)]
        return g(f"{kind}Pool", x, kernel_shape=window, strides=window)
    starts = np.arange(count) * length // count
    ends = ceil_div(np.arange(1, count + 1) * length, count)
    positions = starts[:, None] + np.arange((ends - starts).max())
    windows = g("Gather", x, np.minimum(positions, ends[:, None] - 1), axis=axis)
    if kind == "Max":
        return g("ReduceMax", windows, [axis + 1], keepdims=0)
    shares = (positions < ends[:, None]) / (ends - starts)[:, None]
    weights = shares.reshape(shares.shape + (1,) * (3 - axis)).astype(x.dtype)
    return g("ReduceSum", g("Mul", windows, weights), [axis + 1], keepdims=0)
