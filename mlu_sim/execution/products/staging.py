"""The tensor that joined products read, as the product routine wants it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlu_sim.dtypes import UINT8, Array, DType, is_float, value_range
from mlu_sim.execution.products.packing import Factor
from mlu_sim.execution.tables.calls import STAGE, Strided, is_one, tabulate
from mlu_sim.execution.tables.chains import Chains, Links
from mlu_sim.execution.tables.forwarding import Forwarding
from mlu_sim.execution.tables.memories import ALIGNMENT, Memories
from mlu_sim.execution.tables.padding import padded_copy
from mlu_sim.execution.tables.phases import PlacedCalls
from mlu_sim.isa import Product
from mlu_sim.isa.index import Ints, greatest, least
from mlu_sim.isa.operands import Box, Tile, View, dense_strides

_MOST_BYTES = 1 << 28
_MOST_WASTE = 2  # elements in the copy, for each that the instructions read
_SLICE_ELEMENTS = 1 << 14


class _Reading(NamedTuple):
    """The boxes of a view that one instruction reads."""

    origin: Sequence[Ints]
    extents: Sequence[Ints]
    axes: Sequence[int | None]  # for each of its tile's, the one of the view
    instances: int


@dataclass(frozen=True)
class _Source:
    view: View
    channel: int | None  # the axis that is summed
    fill: float | None
    zero: Strided | int
    readings: Sequence[_Reading]


@dataclass(frozen=True)
class Copy:
    """The least box that holds all that is read: padded, less its zero point, and channels last."""

    source: _Source
    origin: Sequence[int]
    target: Strided

    @property
    def elements(self) -> int:
        return math.prod(self.target.shape)

    @property
    def blank_share(self) -> float:
        """How much of it is padding that has become 0."""
        if self.source.fill != self.source.zero:
            return 0
        axes = zip(self.origin, self.target.shape, self.source.view.shape, strict=True)
        inside = (
            max(min(start + extent, limit) - max(start, 0), 0) for start, extent, limit in axes
        )
        return 1 - math.prod(inside) / self.elements

    def is_padding(self, offsets: Array) -> Array:
        """Whether all channels are, at these bytes."""
        outside = np.zeros(offsets.shape, bool)
        for axis, limit in enumerate(self.source.view.shape):
            start, extent = self.origin[axis], self.target.shape[axis]
            if axis != self.source.channel and (start < 0 or start + extent > limit):
                position = start + offsets // self.target.strides[axis] % extent
                outside |= (position < 0) | (position >= limit)
        return outside

    def tile(self, reading: _Reading) -> Strided:
        tile = self.target
        for axis, start in enumerate(self.origin):
            tile = tile.part(axis, reading.origin[axis] - start, reading.extents[axis])
        return tile.arranged(reading.axes)

    def calls(self, memories: Memories) -> list[PlacedCalls]:
        """In slices, for threads to share."""
        source, target = self.source, self.target
        origin: list[Ints] = list(self.origin)
        longest_step = max(range(len(origin)), key=lambda axis: abs(target.step(axis)), default=0)
        count = 1
        if self.elements > _SLICE_ELEMENTS:
            extent = target.shape[longest_step]
            count = min(extent, self.elements // _SLICE_ELEMENTS + 1)
            edges = np.arange(count + 1) * extent // count
            target = target.part(longest_step, edges[:-1], np.diff(edges))
            origin[longest_step] += edges[:-1]
        values = memories.whole(source.view)
        for axis, start in enumerate(origin):
            values = values.part(axis, start, target.shape[axis])
        factor = Factor(values, source.zero)
        placed = []
        for call in padded_copy(target, factor, origin, source.view.shape, source.fill or 0):
            rows, slices = tabulate(call, count)
            placed.append(PlacedCalls(call, rows, slices, np.zeros_like(slices)))
        return placed


class Stage(NamedTuple):
    tiles: Sequence[Strided]  # where each instruction finds its x
    copy: Copy | None = None  # if that is not where it lies
    zero: Factor | int = 0  # the zero point that the copy still has


def stage_for(
    chains: Chains[Product], dtype: DType, forwarding: Forwarding, memories: Memories
) -> Stage | None:
    source = _source(chains, forwarding, memories)
    if source is None:
        return None
    view = source.view
    is_dense = source.channel is None or view.strides[source.channel] == 1
    if source.fill is None and view.dtype == dtype and is_float(dtype) and is_dense:
        standins = ((forwarding.source(own.site, own.work.x), own.site) for own in chains.links)
        return Stage([memories.find(standin, site.scope) for standin, site in standins])
    zero: Factor | int = 0
    if dtype == UINT8:
        lowest = int(value_range(view.dtype)[0])
        own = source.zero
        zero = Factor(own, lowest) if isinstance(own, Strided) else own - lowest
        source = replace(source, zero=lowest)
    copy = _copy_of(source, dtype)
    read = sum(own.instances * math.prod(map(greatest, own.extents)) for own in source.readings)
    size = copy.elements * dtype.itemsize
    if copy.elements > _MOST_WASTE * read or size > _MOST_BYTES:
        return None
    # The last lane of integers may reach past the last channel.
    memories.stage_bytes = max(memories.stage_bytes, size + ALIGNMENT)
    return Stage(list(map(copy.tile, source.readings)), copy, zero)


def _source(chains: Chains[Product], forwarding: Forwarding, memories: Memories) -> _Source | None:
    """If all the instructions read one view, and in the same way."""
    views, fills, readings = set(), set(), []
    for site, work, _, instances in chains.links:
        box, tile, axes, fill, _ = forwarding.source(site, work.x)
        assert isinstance(box, Box)
        views.add(box.view)
        fills |= {fill} - {None}
        origin, extents = map(site.scope.values, (box.origin, tile.shape))
        readings.append(_Reading(origin, extents, axes, instances.size))
    channels = {reading.axes[-1] for reading in readings} - {None}
    zeros = [_zero(own, forwarding, memories) for own in chains.links]
    zero = zeros[0]
    places = {own.pointer if isinstance(own, Strided) else own for own in zeros}
    if zero is None or max(len(views), len(fills), len(channels), len(places)) > 1:
        return None
    (view,) = views
    if isinstance(zero, Strided):
        zero = zero.arranged([None] * len(view.shape))
    return _Source(view, next(iter(channels), None), next(iter(fills), None), zero, readings)


def _zero(
    links: Links[Product], forwarding: Forwarding, memories: Memories
) -> Strided | int | None:
    """The zero point of x, if there is just one."""
    zero = links.work.x_zero
    if not isinstance(zero, Tile):
        return zero
    found = memories.find(forwarding.source(links.site, zero), links.site.scope)
    return found if isinstance(found.offset, int) and all(map(is_one, found.shape)) else None


def _copy_of(source: _Source, dtype: DType) -> Copy:
    origin, shape = [], []
    for axis in range(len(source.view.shape)):
        start = min(least(own.origin[axis]) for own in source.readings)
        end = max(greatest(own.origin[axis] + own.extents[axis]) for own in source.readings)
        origin.append(start)
        shape.append(end - start)
    order = sorted(range(len(shape)), key=lambda axis: axis == source.channel)
    strides = tuple(step * dtype.itemsize for step in dense_strides(shape, order))
    return Copy(source, origin, Strided(STAGE, 0, dtype, tuple(shape), strides))
