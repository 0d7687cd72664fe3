"""Turns a group into launches that each do one chunk, and repeat where the chunks are alike."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlu_bridges.cross_layer.groups import Cut, Group
from mlu_bridges.cross_layer.shared_axes import MemoryAxis, SharedAxis, Span, Use
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Address, Launch, Turns
from mlu_bridges.memory.allocation import Life, Need, Scratch
from mlu_bridges.tiling.stage_costs import macs_of
from mlu_sim.dtypes import Array
from mlu_sim.isa.index import Index, Variable, ceil_div


class _Chunks:
    """All the chunks along one shared axis. Arrays have an entry for each."""

    def __init__(self, cut: Cut, length: int, inner: set[str]) -> None:
        self.shared_axis: SharedAxis = cut.shared_axis
        self.members = cut.shared_axis.members[:length]
        numbers = np.arange(ceil_div(self.members[0].size, cut.tile))
        self.spans = list(cut.shared_axis.spans(numbers, cut.tile))[:length]
        self.shares = [cut.shared_axis.share(own, numbers, cut.tile).extent for own in self.members]
        self.held: dict[str, Span] = {}  # the part of each inner tensor that is in gsram
        self._shapes = [*self.shares, *(span.extent for span in self.spans)]
        self._starts = []
        for member, span in zip(self.members, self.spans, strict=True):
            for tensor in member.launch.kernel.tensors:
                use = Use(member.launch, tensor, member.axis)
                if use.position is None:
                    continue
                touched = use.touched(span)
                self._shapes += [touched.extent, touched.start - use.window(span).start]
                self._starts.append(touched.start)
                if use.owner in inner:
                    own = use.in_memory(span, cut.shared_axis.along[use.owner])
                    self.held[use.owner] = own.hull(self.held.get(use.owner, own))
        self._starts += [span.start for span in self.held.values()]

    def runs(self) -> Iterator[range]:
        """Chunks of the same shapes, which lie evenly apart."""
        shapes, steps = np.transpose(self._shapes), np.diff(self._starts).T
        first = 0
        for number in range(1, len(shapes)):
            same = (shapes[number] == shapes[first]).all()
            if not (same and (steps[number - 1] == steps[first]).all()):
                yield range(first, number)
                first = number
        yield range(first, len(shapes))

    def room(self, owner: str) -> int:
        return int(self.held[owner].extent.max())


class _Stretch(NamedTuple):
    """A run of chunks along one shared axis."""

    chunks: _Chunks
    numbers: range
    variable: str

    def first(self, values: Array) -> int:
        return int(values[self.numbers.start])

    def growth(self, values: Array, scale: int) -> Index:
        """How much further on the values are in each turn than in the first."""
        if len(self.numbers) == 1:
            return 0
        step = int(values[self.numbers[1]]) - self.first(values)
        return Variable(self.variable) * (step * scale)


class Chunked:
    """An inner tensor is one that only the group uses. It shrinks to the size of a chunk."""

    def __init__(self, group: Group, scratch: Scratch) -> None:
        self.group = group
        self.scratch = scratch
        lives = scratch.turns.items()
        inside = {o for o, own in lives if own.start in group.turns and own[-1] in group.turns}
        self.inner = inside.intersection(*(cut.shared_axis.along for cut in group.cuts))
        self._chunks = [_Chunks(cut, len(group.turns), self.inner) for cut in group.cuts]

    def life(self, life: Life) -> Life:
        """What becomes of a tensor's life, now that the group's kernels run many times."""
        if life.owner in self.inner:
            size = life.size
            for chunks in self._chunks:
                size = size // chunks.shared_axis.along[life.owner].size * chunks.room(life.owner)
            return life._replace(size=size, need=Need.COUNTED_ON)
        group, turns, idle = self.group.turns, life.turns, life.idle
        if not (turns.start < group.stop and group.start < turns.stop):
            return life
        start = max(idle.start, group.stop) if group.start < idle.start else idle.start
        stop = min(idle.stop, group.start) if group.stop > idle.stop else idle.stop
        turns = range(min(turns.start, group.start), max(turns.stop, group.stop))
        return life._replace(turns=turns, idle=range(start, stop))

    def launches(self, outer: tuple[_Stretch, ...] = ()) -> Iterator[Launch]:
        if len(outer) == len(self._chunks):
            rows = reversed(range(len(self.group.turns)))
            yield from (self._launch(row, outer) for row in rows)
            return
        chunks = self._chunks[len(outer)]
        stem = outer[-1].variable if outer else f"chunk{self.group.turns.start}"
        for number, numbers in enumerate(chunks.runs()):
            yield from self.launches((*outer, _Stretch(chunks, numbers, f"{stem}_{number}")))

    def _launch(self, row: int, stretches: Sequence[_Stretch]) -> Launch:
        whole = stretches[0].chunks.members[row].launch
        kernel = whole.kernel
        members = [stretch.chunks.members[row] for stretch in stretches]
        sizes = {
            member.axis: stretch.first(stretch.chunks.spans[row].extent)
            for member, stretch in zip(members, stretches, strict=True)
        }
        tensors, addresses = [], {}
        for tensor in kernel.tensors:
            part, addresses[tensor.name] = self._part(whole, tensor, row, stretches)
            tensors.append(part)
        kernel = replace(
            kernel,
            axes=tuple(replace(own, size=sizes.get(own.name, own.size)) for own in kernel.axes),
            tensors=tuple(tensors),
            body=tuple(self._stage(stage, whole) for stage in kernel.stages),
        )
        macs = macs_of(whole.kernel) if whole.useful_macs is None else whole.useful_macs
        assert isinstance(macs, int)
        macs *= math.prod(stretch.first(stretch.chunks.shares[row]) for stretch in stretches)
        macs //= math.prod(member.size for member in members)
        return replace(
            whole,
            kernel=kernel,
            addresses=addresses,
            repeats=tuple(
                Turns(s.variable, len(s.numbers)) for s in stretches if len(s.numbers) > 1
            ),
            useful_macs=None if macs == macs_of(kernel) else macs,
        )

    def _part(
        self, whole: Launch, tensor: ir.Tensor, row: int, stretches: Sequence[_Stretch]
    ) -> tuple[ir.Tensor, Address]:
        owner, offset = whole.addresses[tensor.name]
        assert isinstance(offset, int)
        size = tensor.dtype.itemsize
        dims, shape = list(tensor.dims), list(tensor.shape)
        strides = [self._shrunk(owner, stride) for stride in tensor.strides]
        first = offset // size  # the element at which the part starts
        growth: Index = 0
        for stretch in stretches:
            chunks = stretch.chunks
            use = Use(whole, tensor, chunks.members[row].axis)
            if use.position is None:
                continue
            at, span = use.position, chunks.spans[row]
            touched = use.touched(span)
            dims[at] = replace(
                dims[at], start=stretch.first(use.window(span).start - touched.start)
            )
            shape[at] = stretch.first(touched.extent)
            skipped, step = touched.start, tensor.strides[at]
            if owner in self.inner:
                along = chunks.shared_axis.along[owner]
                first -= use.offset % along.period // along.stride * along.stride
                skipped = use.in_memory(span, along).start - chunks.held[owner].start
                step = along.stride
            first += stretch.first(skipped) * step
            growth += stretch.growth(skipped, self._shrunk(owner, step) * size)
        part = replace(tensor, dims=tuple(dims), shape=tuple(shape), strides=tuple(strides))
        return part, Address(owner, self._shrunk(owner, first) * size + growth)

    def _stage(self, stage: ir.Stage, whole: Launch) -> ir.Stage:
        if not isinstance(stage, ir.Gather):
            return stage
        owner = whole.addresses[stage.source].memory
        return replace(stage, stride=self._shrunk(owner, stage.stride))

    def _shrunk(self, owner: str, distance: int) -> int:
        """A distance between two of the owner's elements, once it holds only a chunk."""
        if owner not in self.inner:
            return distance
        axes: list[tuple[MemoryAxis, int]]
        axes = [(own.shared_axis.along[owner], own.room(owner)) for own in self._chunks]
        for along, room in sorted(axes, reverse=True):
            periods, rest = divmod(distance, along.period)
            distance = periods * along.stride * room + rest
        return distance
