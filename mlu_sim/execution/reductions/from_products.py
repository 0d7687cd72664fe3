"""The products that the host computes as reductions, from their filters as those lie.

Packing a filter only pays where many rows meet it. Few rows read it in its own format, and a map
that would widen it becomes part of the formula. A depthwise filter has nothing to pack.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from mlu_sim import isa
from mlu_sim.dtypes import FLOAT32, INT64
from mlu_sim.execution.native.code import LANES
from mlu_sim.execution.tables.calls import is_one, side_by_side
from mlu_sim.execution.tables.forwarding import Forwarding, forward
from mlu_sim.formula import IDENTITY, Formula, Term
from mlu_sim.isa.index import Ints
from mlu_sim.isa.operands import WRAM, Box, Tile, dense_strides
from mlu_sim.rows import distinct_rows
from mlu_sim.trace import Region, Scope, Site

_FEW_ROWS = 4  # up to here, memory bounds a product
# Past that a packed filter is twice as fast, but a second copy. Large models are narrow ones.
_FEW_NARROW_ROWS = 16

Axes: TypeAlias = Sequence[int | None]


class _Factor(NamedTuple):
    """formula(*tiles), on the axes of the reduction."""

    tiles: Sequence[Tile]
    formula: Formula = IDENTITY


def as_reductions(sites: Sequence[Site]) -> list[Site]:
    """A kernel's work, with such products replaced, and without the maps that they took over."""
    changed, forwarding = list(sites), functools.cache(lambda: forward(sites))
    for number, site in enumerate(sites):
        if isinstance(site.work, isa.Conv) and _is_depthwise(site.work, site.scope):
            changed[number] = replace(site, instruction=_depthwise(site.work))
        elif isinstance(site.work, isa.MatMul) and _has_few_rows(site, sites, forwarding):
            changed[number] = replace(site, instruction=_matmul(site, sites))
    return [site for site in changed if not _is_idle_widening(site, changed)]


def _is_depthwise(work: isa.Conv, scope: Scope) -> bool:
    """Whether the groups fill the host's vectors better than the filters of one would."""
    groups, filters, channels = map(scope.greatest, (*work.out.shape[-2:], work.w.shape[-1]))
    is_thin = filters == 1 or (channels == 1 and filters <= LANES // 2)
    return groups > filters and is_thin and not work.is_packed


def _has_few_rows(site: Site, sites: Sequence[Site], forwarding: Callable[[], Forwarding]) -> bool:
    """Those of all the instances that meet one tile of a tensor count together."""
    work, scope = site.work, site.scope
    assert isinstance(work, isa.MatMul)
    rows = math.prod(map(scope.greatest, work.out.shape[:-1]))
    rows //= math.prod(map(scope.greatest, work.w.shape[:-2]))
    is_narrow = work.w.dtype != FLOAT32 and not _widening_for(site, sites)
    most = _FEW_NARROW_ROWS if is_narrow else _FEW_ROWS
    if work.sum_type != FLOAT32 or work.is_packed or rows > most:
        return False
    place = forwarding().source(site, work.w).place
    if not isinstance(place, Box):
        return True
    tiles, _ = distinct_rows(side_by_side(scope.values((0, *place.origin))))
    return rows * len(scope.instances[0]) <= most * len(tiles)


def _is_idle_widening(site: Site, sites: Sequence[Site]) -> bool:
    if not (isinstance(site.work, isa.Map) and site.work.out.memory == WRAM):
        return False
    written = site.scope.hull(site.work.out)
    reads = (own.scope.hull(tile) for own in sites for tile in own.reads)
    return not any(map(written.overlaps, reads))


def _arranged(tile: Tile, axes: Axes) -> Tile:
    shape = tuple(1 if axis is None else tile.shape[axis] for axis in axes)
    strides = tuple(0 if axis is None else tile.strides[axis] for axis in axes)
    return replace(tile, shape=shape, strides=strides)


def _reduction(work: isa.Product, x: _Factor, w: _Factor) -> isa.Reduce:
    rank = len(work.out.shape)
    axes = [*range(rank), *[None] * (len(x.tiles[0].shape) - rank)]

    def product(*terms: Term) -> Term:
        left, right = x.formula(*terms[: len(x.tiles)]), w.formula(*terms[len(x.tiles) :])
        return (left.cast(INT64) if work.sum_type == INT64 else left) * right

    return isa.Reduce(
        _arranged(work.out, axes),
        (*x.tiles, *w.tiles),
        "add",
        Formula.of(product, len(x.tiles) + len(w.tiles)),
        partial=work.partial and _arranged(work.partial, axes),
        epilogue=work.epilogue,
        extras=tuple(_arranged(tile, axes) for tile in work.extras),
    )


def _centred(tile: Tile, zero: Tile | int, lined_up: Callable[[Tile], Tile]) -> _Factor:
    if isinstance(zero, Tile):
        return _Factor([lined_up(tile), lined_up(zero)], Formula.of(Term.__sub__, 2))
    return _Factor([lined_up(tile)], Formula.of(lambda own: own - zero if zero else own, 1))


def _depthwise(work: isa.Conv) -> isa.Reduce:
    """Its axes are those of the result, then the taps, and the channels of a group."""
    rank, taps = len(work.out.shape), work.w.shape[2:-1]

    def windows(x: Tile) -> Tile:
        lined = _arranged(x, [*range(rank - 1), None, *[None] * len(taps), rank - 1])
        shape, strides = list(lined.shape), list(lined.strides)
        for axis, tap in ((1 + n, rank + n) for n in range(len(taps)) if x.shape[1 + n] != 1):
            shape[axis], shape[tap] = work.out.shape[axis], taps[axis - 1]
            strides[axis] = x.strides[axis] * work.strides[axis - 1]
            strides[tap] = x.strides[axis] * work.dilations[axis - 1]
        return replace(lined, shape=tuple(shape), strides=tuple(strides))

    def filters(w: Tile) -> Tile:
        return _arranged(w, [*[None] * (rank - 2), *range(rank)])

    x, w = _centred(work.x, work.x_zero, windows), _centred(work.w, work.w_zero, filters)
    return _reduction(work, x, w)


def _matmul(site: Site, sites: Sequence[Site]) -> isa.Reduce:
    """Its axes are those of the result, then those of the sum."""
    work, scope = site.work, site.scope
    assert isinstance(work, isa.MatMul)
    last = len(work.out.shape) - 1
    x = _arranged(work.x, [*range(last), None, last])
    w = _arranged(work.w, [*range(last - 1), None, last - 1, last])
    widening = _widening_for(site, sites)
    axes = _lined_up(widening.out, w, scope) if widening else None
    if widening is None or axes is None:
        return _reduction(work, _Factor([x]), _Factor([w]))
    depth = _arranged(widening.out, axes[last + 1 :]).shape
    steps = dense_strides(list(map(scope.greatest, depth)))
    strides = (*x.strides[:-1], *(x.strides[-1] * step for step in steps))
    x = replace(x, shape=(*x.shape[:-1], *depth), strides=strides)
    parts = [_arranged(tile, axes) for tile in widening.inputs]
    widened = Formula.of(lambda *codes: widening.formula(*codes).cast(w.dtype), len(parts))
    return _reduction(work, _Factor([x]), _Factor(parts, widened))


def _widening_for(site: Site, sites: Sequence[Site]) -> isa.Map | None:
    """The map that wrote the product's filter, if what it read is still there."""
    assert isinstance(site.work, isa.MatMul)
    w, scope = site.work.w, site.scope
    since: list[Region] = []
    for earlier in reversed(sites[: sites.index(site)]):
        if not (out := isa.tile_written(earlier.work)):
            continue
        if earlier.scope.hull(out).overlaps(scope.hull(w)):
            widening = earlier.work
            if not (isinstance(widening, isa.Map) and widening.inputs and earlier.scope is scope):
                return None
            is_kept = not any(scope.hull(a).overlaps(b) for a in widening.inputs for b in since)
            return widening if is_kept and (out.offset, out.dtype) == (w.offset, w.dtype) else None
        since.append(earlier.scope.hull(out))
    return None


def _lined_up(written: Tile, w: Tile, scope: Scope) -> Axes | None:
    """The axes of what was written, in the order of w's. Its last may be several of them."""
    extents = scope.values(written.shape)
    long = [axis for axis, extent in enumerate(extents) if not is_one(extent)]
    by_stride = {written.strides[axis]: axis for axis in long}
    axes: list[int | None] = []
    for position, (extent, stride) in enumerate(zip(scope.values(w.shape), w.strides, strict=True)):
        joined: list[int] = []
        covered: Ints = 1
        while np.any(covered != extent):
            if not isinstance(covered, int) or stride * covered not in by_stride:
                return None
            joined.insert(0, by_stride.pop(stride * covered))
            covered = covered * extents[joined[0]]
        if len(joined) > 1 and position < len(w.shape) - 1:
            return None
        axes += joined or [None]
    return axes if set(long) <= set(axes) else None
