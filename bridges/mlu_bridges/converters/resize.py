"""Resizing, one axis after another: gather the neighbours, then weigh them."""

import math
from typing import NamedTuple

import numpy as np

from mlu_bridges.builder import Builder
from mlu_bridges.converters.enlarging import enlarged, period_of
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, attribute, axis_of, bridge, constraint, valid
from mlu_sim import limits
from mlu_sim.dtypes import FLOAT32, INT32, Array, is_float
from mlu_sim.formula import Term

_FLOAT32_NOISE = 2**-24
_FLOAT64_NOISE = 2**-48
# Each of these is read in the modes to which it applies, and exporters write them in all.
_BY_MODE = (
    "nearest_mode",
    "cubic_coeff_a",
    "exclude_outside",
    "antialias",
    "keep_aspect_ratio_policy",
)


class _Stretch(NamedTuple):
    before: int
    after: int
    scale: float
    exact_after: float  # before it was rounded down
    noise: float  # the relative error of the scale


def _stretches(op: Op) -> dict[int, _Stretch]:
    x = op[0]
    axes = [axis_of(axis, x.rank) for axis in op.get("axes") or range(x.rank)]
    lengths = np.array([x.shape[axis] for axis in axes])
    if op.optional(3) and op[3].size:
        exact = sizes = op.constant(3)
        scales = np.where(lengths, sizes / np.maximum(lengths, 1), 1)
        noise = _FLOAT64_NOISE
        if (policy := op.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            exact = sizes = np.floor(scales * lengths + 0.5)
    else:
        given = op.get("scales") or op.constant(1 if op.version < 11 else 2)
        scales = np.asarray(given, FLOAT32)
        noise = _FLOAT32_NOISE
        exact = scales * lengths.astype(FLOAT32)
        sizes = np.floor(exact)
    valid(np.isfinite(sizes).all() and scales.min() > 0, "A size or a scale is not positive.")
    stretches = {
        axis: _Stretch(x.shape[axis], int(size), float(scale), float(unrounded), noise)
        for axis, size, scale, unrounded in zip(axes, sizes, scales, exact, strict=True)
    }
    shape = [stretches[a].after if a in stretches else size for a, size in enumerate(x.shape)]
    limits.check_tensor("The result", shape, x.dtype.itemsize)
    return stretches


def _coordinates(op: Op, stretch: _Stretch) -> Array:
    """Where each output lies in the input."""
    before, after, scale = stretch.before, stretch.after, stretch.scale
    at = np.arange(after, dtype=np.float64)
    default = "asymmetric" if op.version < 11 else "half_pixel"
    match op.get("coordinate_transformation_mode", default):
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (before - 1) / (after - 1) if after > 1 else at
        case "pytorch_half_pixel" if after == 1:
            return at
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "half_pixel_symmetric":
            return before / 2 * (1 - after / stretch.exact_after) + (at + 0.5) / scale - 0.5
    return (at + 0.5) / scale - 0.5


def _nearest(op: Op, stretch: _Stretch) -> Array:
    at = _coordinates(op, stretch)
    # A position that is on a pixel or between two, but for the scale's rounding, counts as that.
    halves = np.rint(2 * at) / 2
    at = np.where(np.abs(at - halves) <= stretch.noise * (np.abs(at) + 0.5), halves, at)
    legacy = "floor" if stretch.scale >= 1 else "ceil"
    mode = legacy if op.version < 11 else op.get("nearest_mode", "round_prefer_floor")
    shift = 0.5 if mode.startswith("round") else 0
    chosen = np.floor(at + shift) if mode in ("floor", "round_prefer_ceil") else np.ceil(at - shift)
    return np.asarray(np.clip(chosen, 0, stretch.before - 1), INT32)


def _neighbours(op: Op, stretch: _Stretch) -> tuple[Array, Array]:
    """Indices and weights, each [neighbour, output]."""
    at = _coordinates(op, stretch)
    cubic = op.get("mode") == "cubic"
    squeeze = min(stretch.scale, 1) if op.get("antialias") else 1
    radius = math.ceil((2 if cubic else 1) / squeeze)
    indices = np.floor(at) + np.arange(1 - radius, radius + 1)[:, None]
    d = np.abs(indices - at) * squeeze
    if cubic:
        a = op.get("cubic_coeff_a", -0.75)
        near = ((a + 2) * d - (a + 3)) * d * d + 1
        far = a * (((d - 5) * d + 8) * d - 4)
        weights = np.where(d <= 1, near, np.where(d < 2, far, 0))
    else:
        weights = np.maximum(1 - d, 0)
    if op.get("exclude_outside"):
        weights *= (indices >= 0) & (indices < stretch.before)
    indices = np.clip(indices, 0, stretch.before - 1)
    return indices.astype(INT32), (weights / weights.sum(0)).astype(FLOAT32)


_CONSTANT_TARGET = "The scales or the sizes must be constant."


@constraint(_CONSTANT_TARGET)
def _constant_target(op: Op) -> None:
    for position in (1,) if op.version < 11 else (2, 3):
        if op.optional(position) and op[position].size:
            op.constant(position, _CONSTANT_TARGET)


@constraint("Integers must be resized to the nearest neighbour.")
def _nearest_or_floats(op: Op) -> str | None:
    mode = op.get("mode", "nearest")
    return None if mode == "nearest" or is_float(op[0].dtype) else f"the mode is {mode!r}"


_NO_CROP = attribute(
    "coordinate_transformation_mode",
    "It must not crop.",
    lambda mode: mode != "tf_crop_and_resize",
)


@bridge("Resize", "Upsample", needs=[_constant_target, _nearest_or_floats, _NO_CROP])
def resize(graph: Builder, op: Op) -> Node:
    x = op[0]
    nearest = op.get("mode", "nearest") == "nearest"
    op.ignore(1, "extrapolation_value")  # they are for cropping
    op.ignore(*_BY_MODE)
    stretches = {
        axis: stretch
        for axis, stretch in sorted(_stretches(op).items(), reverse=True)
        if (stretch.scale, stretch.before) != (1, stretch.after)
    }
    if not nearest and x.size and stretches:
        periods = {
            axis: period_of(*_neighbours(op, own), own.before) for axis, own in stretches.items()
        }
        if None not in periods.values():
            return enlarged(graph, x, {axis: own for axis, own in periods.items() if own})
    for axis, stretch in stretches.items():
        if nearest:
            x = graph.gather(x, graph.const(_nearest(op, stretch)), axis)
            continue
        indices, weights = _neighbours(op, stretch)
        shares = graph.const(weights.reshape(weights.shape + (1,) * (x.rank - axis - 1)))
        neighbours = graph.gather(x, graph.const(indices), axis)
        sums = graph.reduce(
            "add", graph.map(Term.__mul__, neighbours, shares, dtype=FLOAT32), [axis]
        )
        x = graph.reshape(sums, (*x.shape[:axis], stretch.after, *x.shape[axis + 1 :]))
    return graph.cast(x, op[0].dtype)
