"""Every byte of a tile is written before it is read, on the core that reads it."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.isa.index import Index
from mlu_sim.isa.operands import SRAM, Tile, axes_within
from mlu_sim.isa.text import spell_instruction
from mlu_sim.rows import distinct_rows
from mlu_sim.trace import Scope, Site, Trace


class _Use(NamedTuple):
    """The first time that a core touches certain bytes."""

    step: int
    writes: bool  # an instruction reads before it writes, and False sorts first
    tile: int  # its position in the list of uses
    geometry: tuple[int, ...]  # the offset, then the extents


class _Bytes:
    """A set of bytes, as sorted stretches that do not touch."""

    def __init__(self) -> None:
        self._starts = self._ends = np.zeros(0, np.int64)

    def add(self, starts: Array, length: int) -> None:
        every_start = np.concatenate([self._starts, starts])
        order = np.argsort(every_start)
        every_start = every_start[order]
        reach = np.maximum.accumulate(np.concatenate([self._ends, starts + length])[order])
        gaps = np.flatnonzero(every_start[1:] > reach[:-1])
        self._starts = every_start[np.append(0, gaps + 1)]
        self._ends = reach[np.append(gaps, -1)]

    def holds(self, starts: Array, length: int) -> bool:
        stretch = np.searchsorted(self._starts, starts, "right") - 1
        return bool((stretch >= 0).all() and (starts + length <= self._ends[stretch]).all())


def check_written(trace: Trace) -> None:
    """The check for races has shown that the order of the steps is the order in time."""
    writes: list[tuple[Site, Tile]] = []
    by_place: defaultdict[tuple[str, Index], list[tuple[Site, Tile]]] = defaultdict(list)
    doubtful: list[tuple[Site, Tile]] = []
    for site in trace.work:
        for tile in site.reads:
            earlier = reversed(by_place[tile.memory, tile.offset])
            if not any(_covers(*write, site, tile) for write in earlier):
                doubtful.append((site, tile))
        if out := site.written:
            writes.append((site, out))
            by_place[out.memory, out.offset].append((site, out))
    for site, tile in doubtful:
        region = site.scope.hull(tile)
        nearby = [
            (writer, out) for writer, out in writes if writer.scope.hull(out).overlaps(region)
        ]
        if not _always_written(trace, [(site, tile), *nearby]):
            instruction = spell_instruction(site.work)
            raise Error(f"This reads {tile.memory} that nothing wrote: {instruction}")


def _covers(writer: Site, out: Tile, reader: Site, tile: Tile) -> bool:
    """Whether it plainly does. The two tiles start in the same place."""
    if reader.scope.within(writer.scope) and (tile == out or axes_within(tile, out) is not None):
        return True
    return reader.scope is writer.scope and _fills(out, tile, reader.scope)


def _fills(out: Tile, tile: Tile, scope: Scope) -> bool:
    """Whether it leaves no gap from the tile's first byte to its last, whatever their axes."""
    start, end, _ = scope.span(out)
    is_dense = end - start == math.prod(scope.values(out.shape)) * out.dtype.itemsize
    return bool(np.all(is_dense & (scope.span(tile).end <= end)))


def _always_written(trace: Trace, uses: list[tuple[Site, Tile]]) -> bool:
    """The first of `uses` is the read. Cores with the same history are checked once."""
    sharers = trace.chip.cores_per_cluster if uses[0][1].memory == SRAM else 1
    histories: dict[int, list[_Use]] = {}
    for position, (site, tile) in enumerate(uses):
        steps, cores = site.scope.instances
        columns = np.broadcast_arrays(
            cores // sharers, *site.scope.values((tile.offset, *tile.shape))
        )
        table = np.stack([steps, *columns], 1)[np.argsort(steps, kind="stable")]
        firsts, _ = distinct_rows(table[:, 1:])
        for step, owner, *geometry in table[firsts].tolist():
            use = _Use(step + site.position, position > 0, position, tuple(geometry))
            histories.setdefault(owner, []).append(use)
    for history in {tuple(sorted(history)) for history in histories.values()}:
        written = _Bytes()
        for use in history:
            stretches = _stretches(uses[use.tile][1], *use.geometry)
            if use.writes:
                written.add(*stretches)
            elif not written.holds(*stretches):
                return False
    return True


def _stretches(tile: Tile, offset: int, *extents: int) -> tuple[Array, int]:
    """Where each run of the tile's bytes starts, and their common length."""
    size = tile.dtype.itemsize
    starts = np.array([offset])
    length = size
    for stride, extent in sorted(zip(tile.strides, extents, strict=True)):
        if stride * size <= length:
            length += (extent - 1) * stride * size
        elif extent > 1:
            starts = np.unique(starts[:, None] + np.arange(extent) * stride * size)
    return starts, length
