"""Follows an axis back through a run of kernels, so that they can be cut along it together.

The kernels name their axes as they like, and see their tensors through any aliases. What ties two
axes together is memory: a step along each moves by a multiple of the same stride.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.dims import Dim
from mlu_bridges.kernel.launch import Launch
from mlu_sim.isa.index import Ints, ceil_div
from mlu_sim.isa.notation import Name


class Span(NamedTuple):
    """Positions along an axis. There may be an entry for each chunk, or for each candidate."""

    start: Ints
    stop: Ints

    @property
    def extent(self) -> Ints:
        return self.stop - self.start

    def hull(self, other: "Span") -> "Span":
        return Span(np.minimum(self.start, other.start), np.maximum(self.stop, other.stop))


class MemoryAxis(NamedTuple):
    """An axis of the elements of an owner."""

    stride: int
    size: int

    @property
    def period(self) -> int:
        return self.stride * self.size


@dataclass(frozen=True)
class Use:
    """A tensor of a kernel that is cut along `axis`."""

    launch: Launch
    tensor: ir.Tensor
    axis: Name

    @property
    def owner(self) -> str:
        return self.launch.addresses[self.tensor.name].memory

    @property
    def offset(self) -> int:
        """In elements."""
        offset = self.launch.addresses[self.tensor.name].offset
        assert isinstance(offset, int)
        return offset // self.tensor.dtype.itemsize

    @property
    def position(self) -> int | None:
        """Of the dim that follows the axis."""
        return next((i for i, dim in enumerate(self.tensor.dims) if dim.axis == self.axis), None)

    def window(self, span: Span) -> Span:
        """What the kernel touches of that dim, padding included."""
        assert self.position is not None
        dim = self.tensor.dims[self.position]
        start = span.start * dim.stride + dim.start
        return Span(start, start + dim.extent({**self.launch.kernel.tile, self.axis: span.extent}))

    def touched(self, span: Span) -> Span:
        """The same without the padding, but never empty."""
        assert self.position is not None
        size = self.tensor.shape[self.position]
        start, stop = self.window(span)
        start = np.minimum(np.maximum(start, 0), size - 1)
        return Span(start, np.minimum(np.maximum(stop, start + 1), size))

    def in_memory(self, span: Span, along: MemoryAxis) -> Span:
        """The same in the owner's own positions."""
        assert self.position is not None
        first = self.offset % along.period // along.stride
        step = self.tensor.strides[self.position] // along.stride
        start, stop = self.touched(span)
        return Span(first + start * step, first + (stop - 1) * step + 1)

    def keeps_to(self, along: MemoryAxis) -> bool:
        """Whether the kernel's axis, and nothing else, moves along the owner's."""
        if self.position is None or self.tensor.indices:
            return False
        steps = list(zip(self.tensor.shape, self.tensor.strides, strict=True))
        size, stride = steps.pop(self.position)
        steps += [(stage.count, stage.stride) for stage in gathers_from(self.tensor, self.launch)]
        if stride <= 0 or stride % along.stride or any(step < 0 for _, step in steps):
            return False
        within = sum((count - 1) * step for count, step in steps if step % along.period)
        stays_inside = self.offset % along.stride + within < along.stride
        return stays_inside and self.offset % along.period + (size - 1) * stride < along.period


def gathers_from(tensor: ir.Tensor, launch: Launch) -> list[ir.Gather]:
    stages = launch.kernel.stages
    return [own for own in stages if isinstance(own, ir.Gather) and own.source == tensor.name]


class Member(NamedTuple):
    """A kernel that can be cut along the shared axis."""

    launch: Launch
    axis: Name
    readers: Sequence[Use]  # of its results, among the later members

    @property
    def size(self) -> int:
        return self.launch.kernel.axis[self.axis].size


class SharedAxis:
    """Its members are the launches from the last one back, as far as they can follow."""

    def __init__(self, launches: Sequence[Launch], axis: Name, elements: Mapping[str, int]) -> None:
        self.members: list[Member] = []
        self.along: dict[str, MemoryAxis] = {}  # for each owner that a member writes for another
        self._elements = elements
        self._readers: defaultdict[str, list[Use]] = defaultdict(list)
        self._writers: defaultdict[str, list[Use]] = defaultdict(list)
        for launch in reversed(launches):
            axes = cuttable_axes(launch.kernel) if self.members else [axis]
            can_join = launch.is_fixed and launch.block == launches[-1].block
            if not (can_join and any(self._join(launch, name) for name in axes)):
                break

    def _join(self, launch: Launch, axis: Name) -> bool:
        uses = [Use(launch, tensor, axis) for tensor in launch.kernel.tensors]
        results = [use for use in uses if use.tensor.name in launch.kernel.written]
        if any(use.position is None for use in results):
            return False
        if launch.block and any(self._writers[use.owner] for use in uses if use not in results):
            return False  # one chunk would overwrite the carried value that the next has to read
        passed_on = [use for use in results if self._readers[use.owner]]
        if self.members and not (passed_on or self._is_a_side_branch(launch, axis)):
            return False
        along = {use.owner: self._axis_written(use) for use in passed_on}
        if None in along.values():
            return False
        self.along |= {owner: own for owner, own in along.items() if own}
        readers = [reader for owner in along for reader in self._readers[owner]]
        self.members.append(Member(launch, axis, readers))
        for use in uses:
            (self._writers if use in results else self._readers)[use.owner].append(use)
        return True

    def _is_a_side_branch(self, launch: Launch, axis: Name) -> bool:
        """As a query's kernels are to the key's: they end beside them, with the same tokens."""
        has_windows = any(dim.tap for tensor in launch.kernel.tensors for dim in tensor.dims)
        return launch.kernel.axis[axis].size == self.members[0].size and not has_windows

    def _axis_written(self, writer: Use) -> MemoryAxis | None:
        """The axis of the owner along which the writer moves, if all its users agree on it."""
        tensor, position, owner = writer.tensor, writer.position, writer.owner
        assert position is not None
        along = MemoryAxis(tensor.strides[position], tensor.shape[position])
        if tensor.dims[position] != Dim(writer.axis) or along.stride <= 0:
            return None
        if self._elements[owner] % along.period or self.along.get(owner, along) != along:
            return None
        users = [writer, *self._writers[owner], *self._readers[owner]]
        return along if all(use.keeps_to(along) for use in users) else None

    def share(self, member: Member, chunk: Ints, tile: Ints) -> Span:
        """The part of a member that falls to a chunk. `tile` is the last member's."""
        own = ceil_div(tile * member.size, self.members[0].size)
        return Span(
            np.minimum(chunk * own, member.size), np.minimum((chunk + 1) * own, member.size)
        )

    def spans(self, chunk: Ints, tile: Ints) -> Iterator[Span]:
        """What each member computes for a chunk: its share, and the halo that its readers need."""
        found: dict[int, Span] = {}
        for member in self.members:
            start, stop = self.share(member, chunk, tile)
            span = Span(np.minimum(start, member.size - 1), stop)
            for reader in member.readers:
                span = span.hull(
                    reader.in_memory(found[id(reader.launch)], self.along[reader.owner])
                )
            found[id(member.launch)] = span
            yield span


def cuttable_axes(kernel: ir.Kernel) -> list[Name]:
    """Axes of rows, unless a stage depends on where along one it stands."""
    rows = (axis for axis in kernel.axes_with("rows") if axis.size > 1)
    return [axis.name for axis in rows if axis.name not in kernel.stops_by]
