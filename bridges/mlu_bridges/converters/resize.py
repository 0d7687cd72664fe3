"""Resizing, one axis after another: gather the neighbours, then weigh them."""

import math
from typing import NamedTuple

import numpy as np

from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, attribute, axis_of, bridge, constraint, valid
from mlu_sim import limits
from mlu_sim.dtypes import FLOAT32, INT32, Array, is_float
from mlu_sim.formula import Term


class _Stretch(NamedTuple):
    before: int
    after: int
    scale: float
    exact_after: float  # before it was rounded down


def _stretches(op: Op) -> dict[int, _Stretch]:
    x = op[0]
    axes = [axis_of(axis, x.rank) for axis in op.get("axes") or range(x.rank)]
    lengths = np.array([x.shape[axis] for axis in axes], FLOAT32)
    if op.optional(3) and op[3].size:
        exact = sizes = op.constant(3)
        scales = np.where(lengths, sizes.astype(FLOAT32) / np.maximum(lengths, 1), 1)
        if (policy := op.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            exact = sizes = np.floor(scales * lengths + 0.5)
    else:
        given = op.get("scales") or op.constant(1 if op.version < 11 else 2)
        scales = np.asarray(given, FLOAT32)
        exact = scales * lengths
        sizes = np.floor(exact)
    valid(np.isfinite(sizes).all() and scales.min() > 0, "A size or a scale is not positive.")
    limits.check_tensor("The result", list(map(int, sizes)), x.dtype.itemsize)
    rows = zip(axes, sizes, scales, exact, strict=True)
    return {a: _Stretch(x.shape[a], int(n), float(scale), float(e)) for a, n, scale, e in rows}


def _coordinates(op: Op, stretch: _Stretch) -> Array:
    """Where each output lies in the input. float32 settles ties as onnxruntime does."""
    before, after, scale, exact = stretch
    at = np.arange(after, dtype=np.float32)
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
            return before / 2 * (1 - after / exact) + (at + 0.5) / scale - 0.5
    return (at + 0.5) / scale - 0.5


def _nearest(op: Op, stretch: _Stretch) -> Array:
    at = _coordinates(op, stretch)
    legacy = "floor" if stretch.scale >= 1 else "ceil"
    mode = legacy if op.version < 11 else op.get("nearest_mode", "round_prefer_floor")
    shift = 0.5 if mode.startswith("round") else 0
    chosen = np.floor(at + shift) if mode in ("floor", "round_prefer_ceil") else np.ceil(at - shift)
    return np.asarray(np.clip(chosen, 0, stretch.before - 1), INT32)


def _neighbours(op: Op, stretch: _Stretch) -> tuple[Array, Array]:
    """Indices and weights, each [neighbour, output]."""
    at, cubic = _coordinates(op, stretch).astype(float), op.get("mode") == "cubic"
    squeeze = min(stretch.scale, 1) if op.get("antialias") else 1
    radius = math.ceil((2 if cubic else 1) / squeeze)
    indices = np.floor(at) + np.arange(1 - radius, radius + 1)[:, None]
    d = np.abs(indices - at) * squeeze
    if cubic:
        a = op.get("cubic_coeff_a", -0.75)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.where(d <= 1, near, np.where(d < 2, far, 0))
    else:
        weights = np.maximum(1 - d, 0)
    if op.get("exclude_outside"):
        weights *= (indices >= 0) & (indices < stretch.before)
    indices = np.clip(indices, 0, stretch.before - 1)
    return indices.astype(INT32), (weights / weights.sum(0)).astype(FLOAT32)


@constraint("The scales or the sizes must be constant.")
def _constant_target(op: Op) -> str | None:
    targets = op.inputs[1 if op.version < 11 else 2 :]
    computed = any(node and node.size and not node.constant for node in targets)
    return "they are computed at run time" if computed else None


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
    x, nearest = op[0], op.get("mode", "nearest") == "nearest"
    for axis, stretch in sorted(_stretches(op).items(), reverse=True):
        if stretch.scale == 1 and stretch.before == stretch.after:
            continue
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
