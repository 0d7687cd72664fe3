"""Rounds and prunes weights on the host. The sum runs along all axes after the channels'."""

import itertools

import numpy as np

from mlu_bridges.graph.constants import Constant, Narrow, combined
from mlu_bridges.weights.packing import whole_blocks
from mlu_bridges.weights.pieces import by_rows
from mlu_sim.dtypes import E8M0, FLOAT32, INT32, UINT8, Array, is_float, largest_finite, nearest
from mlu_sim.errors import Error
from mlu_sim.formats import MX_HEADROOM, SPARSE_GROUP, SPARSE_KEPT, Format
from mlu_sim.isa.index import ceil_div


def rounded(w: Constant, to: Format, channel_axis: int, per_channel: bool = True) -> Narrow:
    """Symmetrically, with a scale for each block along the last axis, or else for each channel."""
    if to.block:
        axis, block = len(w.shape) - 1, to.block
        blocks = Narrow(w, _block_scales(w, to), block_axis=axis, block=block)
    else:
        blocks = Narrow(w, channel_steps(w, to, channel_axis, per_channel))
    assert blocks.scale

    @by_rows
    def encode(values: Array, scales: Array) -> Array:
        steps = scales.astype(FLOAT32)
        if not np.isfinite(steps).all():
            raise Error(f"Some weights are too large for {to} and its scales, or not finite.")
        steps = blocks.by_code(np.where(steps, steps, 1))
        return nearest(values.astype(FLOAT32) / steps, to.element)

    codes = combined(("codes", to), to.element, w.shape, encode, w, blocks.scale)
    return Narrow(codes, blocks.scale, block_axis=blocks.block_axis, block=blocks.block)


def channel_steps(w: Constant, to: Format, channel_axis: int, per_channel: bool) -> Constant:
    """Those that give each channel's largest magnitude the largest code."""
    summed = tuple(range(channel_axis + 1 if per_channel else 0, len(w.shape)))

    def steps(values: Array) -> Array:
        peaks = np.abs(values.astype(FLOAT32)).max(summed, keepdims=True)
        found = peaks / np.float32(largest_finite(to.element))
        return np.where(found == 0, np.float32(1), found)

    shape = tuple(1 if axis in summed else size for axis, size in enumerate(w.shape))
    return w.derived(
        ("steps", to, summed), FLOAT32, shape, by_rows(steps) if per_channel else steps
    )


def _block_scales(w: Constant, to: Format) -> Constant:
    block, dtype = to.block, to.block_scale
    assert block and dtype

    @by_rows
    def scales(values: Array) -> Array:
        blocks = whole_blocks(values.astype(FLOAT32), block).reshape(*values.shape[:-1], -1, block)
        by_place = np.ascontiguousarray(np.moveaxis(blocks, -1, 0))  # numpy is slow on short rows
        low, high = by_place.min(0), by_place.max(0)
        if dtype == E8M0:  # OCP's rule keeps only the exponent
            peaks = np.maximum(high, -low) / np.float32(MX_HEADROOM)
            return np.asarray(peaks.view(INT32) >> 23).astype(UINT8).view(E8M0)
        # Signed, so that the weight of the largest magnitude gets the lowest code and none is idle.
        lowest = -largest_finite(to.element) - 1
        with np.errstate(over="ignore"):
            return np.asarray(np.where(high > -low, high, low) / np.float32(lowest), dtype)

    return w.derived(("scales", to), dtype, (*w.shape[:-1], ceil_div(w.shape[-1], block)), scales)


def _largest_two(sizes: Array) -> list[Array]:
    """For each place of the groups of four, whether it has one of them. Ties go to the first."""
    groups = whole_blocks(sizes, SPARSE_GROUP).reshape(*sizes.shape[:-1], -1, SPARSE_GROUP)
    by_place = np.ascontiguousarray(np.moveaxis(groups, -1, 0))
    losses = np.zeros(by_place.shape, UINT8)
    for earlier, later in itertools.combinations(range(SPARSE_GROUP), 2):
        later_wins = by_place[later] > by_place[earlier]
        losses[earlier] += later_wins
        losses[later] += ~later_wins
    return list(losses < SPARSE_KEPT)


def kept_places(sizes: Array) -> Array:
    """[..., group, 2]: where the largest two of each four lie, in order."""
    dropped = [(~is_kept).view(UINT8) for is_kept in _largest_two(sizes)]
    first = dropped[0] * (1 + dropped[1])
    second = SPARSE_GROUP - 1 - dropped[-1] * (1 + dropped[-2])
    return np.stack([first, second], -1)


def pruned(w: Constant, axis: int) -> Constant:
    """With only the two largest of each four along a later axis. Narrow ones keep their scales."""

    def is_kept(values: Array) -> Array:
        sizes = np.fmin(np.abs(np.moveaxis(values, axis, -1).astype(FLOAT32)), np.inf)  # for NaN
        hits = np.stack(_largest_two(sizes), -1)
        rows: Array = hits.reshape(*sizes.shape[:-1], -1)[..., : sizes.shape[-1]]
        return np.moveaxis(rows, -1, axis)

    narrow = w.narrow
    if narrow is None or (isinstance(narrow.zero, Constant) and is_float(narrow.zero.dtype)):
        zero = np.zeros((), w.dtype)
        zeroed = by_rows(lambda values: np.where(is_kept(values), values, zero))
        return w.derived(("pruned", axis), w.dtype, w.shape, zeroed)
    dtype = narrow.codes.dtype

    def prune(values: Array, codes: Array, zeros: Array) -> Array:
        return np.where(is_kept(values), codes, narrow.by_code(zeros).astype(dtype))

    zeros = narrow.zero
    if not isinstance(zeros, Constant):
        zeros = Constant.of(np.full((1,) * len(w.shape), zeros))
    codes = combined(("pruned", axis), dtype, w.shape, prune, w, narrow.codes, zeros)
    return narrow.rearranged(codes, lambda parameter: parameter).widened(w.dtype)


def is_two_of_four(w: Constant, axis: int) -> bool:
    """Whether it is pruned already."""

    def holds(values: Array) -> bool:
        rows = np.moveaxis(values, axis, -1)
        first = rows[(0,) * (rows.ndim - 1)]
        if _most_in_a_group(first) > SPARSE_KEPT:
            return False
        return 0 < _most_in_a_group(rows) <= SPARSE_KEPT

    return all(holds(member.array()) for member in w.members)


def _most_in_a_group(rows: Array) -> int:
    starts = np.arange(0, rows.shape[-1], SPARSE_GROUP)
    return int(np.add.reduceat(rows != 0, starts, -1, dtype=UINT8).max())
