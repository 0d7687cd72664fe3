"""Chooses which kernels run together chunk by chunk, so that what they pass on stays in gsram.

Each kernel is priced by a roofline, and dynamic programming finds the cheapest cut points.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlu_bridges.cross_layer.shared_axes import SharedAxis, Span, Use, cuttable_axes
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Alone, Launch
from mlu_bridges.memory.allocation import Scratch, gsram_capacity, reread_rows
from mlu_bridges.tiling.search import Tiler
from mlu_bridges.tiling.stage_costs import work_cycles
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.isa.index import Ints, ceil_div
from mlu_sim.isa.operands import GSRAM
from mlu_sim.timing import costs

_LONGEST_GROUP = 32
_MOST_SHARED_AXES = 3  # a batch, and the rows and columns of an image
_MOST_CHUNKS = 4096
_SLENDEREST = 6  # a chunk's longer side over its shorter
_USABLE_SHARE = 0.97  # of gsram, which fragments
_EXPOSED_SHARE = 0.15  # of the shorter of copies and arithmetic, which the longer fails to hide


class Cut(NamedTuple):
    shared_axis: SharedAxis
    tile: int  # of the group's last kernel


@dataclass(frozen=True)
class Group:
    turns: range  # of its launches
    cuts: Sequence[Cut] = ()  # the outer first
    why_alone: Alone | None = None


def singly(launches: Sequence[Launch], why: Alone) -> list[Group]:
    return [Group(range(turn, turn + 1), why_alone=why) for turn in range(len(launches))]


def groups_of(
    launches: Sequence[Launch], scratch: Scratch, resident: set[str], tiler: Tiler
) -> list[Group]:
    """Every launch is in one. The `resident` tensors would be in gsram without any groups."""
    spilled = scratch.turns.keys() - resident
    if not spilled:
        return singly(launches, Alone.NO_NEED)
    planner = _Planner(launches, scratch, resident, tiler)
    cheapest: list[float] = [0]  # for the launches before each turn
    last_groups: list[Group] = []
    reasons = dict.fromkeys(range(len(launches)), Alone.NO_NEED)
    for last, launch in enumerate(launches):
        options = [(planner.alone(last), Group(range(last, last + 1)))]
        if spilled.intersection(launch.owners + launches[last - 1].owners):
            options += planner.ending_at(last)
            reach = options[-1][1].turns
            reasons |= dict.fromkeys(reach, Alone.DEARER if len(reach) > 1 else Alone.NO_WAY)
        cycles, group = min(options, key=lambda own: cheapest[own[1].turns.start] + own[0])
        cheapest.append(cheapest[group.turns.start] + cycles)
        last_groups.append(group)
    groups = [last_groups[-1]]
    while groups[-1].turns.start:
        groups.append(last_groups[groups[-1].turns.start - 1])
    return [
        own if own.cuts else replace(own, why_alone=reasons[own.turns.start])
        for own in groups[::-1]
    ]


class _Roofline(NamedTuple):
    """Of a whole kernel."""

    on_chip: float  # cycles, if it needed no DRAM
    fixed: float  # cycles for which it waits, however little it does
    traffic: Mapping[str, float]  # the bytes of each tensor, by name


def _roofline(kernel: ir.Kernel, chip: Chip) -> _Roofline:
    traffic = {
        str(own.name): float(math.prod(own.shape) * own.dtype.itemsize) for own in kernel.tensors
    }
    bandwidth = min(costs.channel_bandwidth(chip, GSRAM), chip.cores * chip.port.bytes_per_cycle)
    fixed = chip.barrier_cycles + chip.dram.latency + 2 * chip.sram.latency
    # The array fills and drains, and a tile of each operand has to arrive first.
    fixed += 8 * (chip.matrix.rows + chip.matrix.cols)
    on_chip = max(work_cycles(kernel, chip), sum(traffic.values()) / bandwidth)
    return _Roofline(on_chip, fixed, traffic)


def _cycles(on_chip: Ints, dram_bytes: Ints, chip: Chip) -> Ints:
    dram = dram_bytes / chip.dram.streamed_per_cycle
    return np.maximum(on_chip, dram) + _EXPOSED_SHARE * np.minimum(on_chip, dram)


class _Planner:
    def __init__(
        self, launches: Sequence[Launch], scratch: Scratch, resident: set[str], tiler: Tiler
    ) -> None:
        self.launches = launches
        self.scratch = scratch
        self.resident = resident
        self.tiler, self.chip = tiler, tiler.chip
        self.rooflines = [_roofline(launch.kernel, self.chip) for launch in launches]
        self.traffic_in_a_group = functools.cache(self._traffic_in_a_group)

    def _traffic_in_a_group(self, turn: int) -> Mapping[str, float]:
        """Alone, a wide product could stage its rows. In a group each cluster fetches its own."""
        launch, traffic = self.launches[turn], self.rooflines[turn].traffic
        x = reread_rows(launch.kernel)
        if x is None or len(launch.kernel.stages) > 1:  # one that widens its weights cannot
            return traffic
        near = {name for name, own in launch.addresses.items() if own.memory in self.resident}
        fetching, staged = (
            self.tiler.estimated_cycles(launch.kernel.with_in_gsram(names))
            for names in (near - {x}, near | {x})
        )
        bandwidth = self.chip.dram.streamed_per_cycle
        if fetching <= staged + traffic[x] / bandwidth:
            return traffic
        others = sum(size for name, size in traffic.items() if name not in near | {x})
        return {**traffic, x: max(fetching * bandwidth - others, traffic[x])}

    def alone(self, turn: int) -> float:
        on_chip, fixed, traffic = self.rooflines[turn]
        addresses = self.launches[turn].addresses.items()
        far = (name for name, own in addresses if own.memory not in self.resident)
        dram = sum(traffic.get(name, 0) for name in far)  # a table's is too little to count
        return float(_cycles(on_chip, dram, self.chip) + fixed)

    def ending_at(self, last: int) -> Iterator[tuple[float, Group]]:
        """The best group of each length, and its cycles."""
        launches = self.launches[max(last + 1 - _LONGEST_GROUP, 0) : last + 1]
        axes = cuttable_axes(launches[-1].kernel)
        shared_axes = [SharedAxis(launches, axis, self.scratch.elements) for axis in axes]
        shared_axes = [own for own in shared_axes if len(own.members) > 1][:_MOST_SHARED_AXES]
        if not shared_axes:
            return
        candidates = _Candidates(self, last, shared_axes)
        for first in range(last, last - max(len(own.members) for own in shared_axes), -1):
            cycles = candidates.extend_to(first)
            best = int(cycles.argmin())
            if first < last and cycles[best] < np.inf:
                yield float(cycles[best]), Group(range(first, last + 1), candidates.cuts(best))


class _Candidates:
    """Every way to cut a group that grows backwards. Arrays are [launch, candidate], last first."""

    def __init__(self, planner: _Planner, last: int, shared_axes: Sequence[SharedAxis]) -> None:
        self.planner = planner
        self.last = last
        self.shared_axes = shared_axes
        sizes = np.array([own.members[0].size for own in shared_axes])
        self.tiles = _tiles(sizes.tolist())
        counts = ceil_div(sizes[:, None], self.tiles)
        self.is_cut = counts > 1
        self.chunks = counts.prod(0)
        self.evenness = (sizes[:, None] / (counts * self.tiles)).prod(0)
        # A chunk in the middle has its halo on both sides.
        self.spans = [
            own.spans((count - 1) // 2, tile)
            for own, count, tile in zip(shared_axes, counts, self.tiles, strict=True)
        ]
        depth = max(len(own.members) for own in shared_axes)
        self.possible = np.ones(len(self.chunks), bool)
        self.on_chip = np.zeros((depth, len(self.chunks)))  # cycles of a chunk without DRAM
        self.spilled = np.zeros_like(self.on_chip)  # bytes that it moves to and from DRAM
        self.resident = np.zeros_like(self.on_chip)  # and those of outer tensors in gsram
        self.live = np.zeros_like(self.on_chip)  # bytes of gsram that inner tensors take
        self.fixed = 0.0
        self.moved: dict[str, list[tuple[int, Array]]] = {}  # by owner: each user and its bytes
        self.outer_residents: dict[str, int] = {}

    def cuts(self, candidate: int) -> list[Cut]:
        chosen = zip(
            self.shared_axes, self.tiles[:, candidate], self.is_cut[:, candidate], strict=True
        )
        return [Cut(shared_axis, int(tile)) for shared_axis, tile, is_cut in chosen if is_cut]

    def extend_to(self, first: int) -> Array:
        """Take in one more launch, and give the cycles of each candidate."""
        planner, row = self.planner, self.last - first
        launch, roofline = planner.launches[first], planner.rooflines[first]
        spans: list[tuple[SharedAxis, Span]] = []
        for shared_axis, own, is_cut in zip(self.shared_axes, self.spans, self.is_cut, strict=True):
            if span := next(own, None):
                spans.append((shared_axis, span))
            else:
                self.possible &= ~is_cut
        share = math.prod(span.extent / own.members[row].size for own, span in spans)
        self.on_chip[row] = roofline.on_chip * share * self.evenness
        self.fixed += roofline.fixed
        for tensor in launch.kernel.tensors:
            uses = [(Use(launch, tensor, own.members[row].axis), span) for own, span in spans]
            size = planner.traffic_in_a_group(first)[tensor.name] * self._share(uses)
            self._move(row, launch.addresses[tensor.name].memory, size)
        for owner in launch.owners:
            life = planner.scratch.turns.get(owner)
            if life and life.start == first and life.stop <= self.last + 1:
                self._keep_inside(owner, life, share)
        return self._cycles(row + 1)

    def _share(self, uses: Sequence[tuple[Use, Span]]) -> Array:
        """Of one tensor, in an average chunk."""
        tensor = uses[0][0].tensor
        shares = [
            use.touched(span).extent / tensor.shape[use.position]
            for use, span in uses
            if use.position is not None
        ]
        return np.asarray(
            math.prod(shares) * self.evenness if shares else np.ones(len(self.chunks))
        )

    def _move(self, row: int, owner: str, size: Array) -> None:
        self.moved.setdefault(owner, []).append((row, size))
        if owner in self.planner.resident:
            self.resident[row] += size
            self.outer_residents[owner] = self.planner.scratch.sizes[owner]
        else:
            self.spilled[row] += size

    def _keep_inside(self, owner: str, life: range, share: Ints) -> None:
        traffic = self.resident if owner in self.planner.resident else self.spilled
        for row, size in self.moved[owner]:
            traffic[row] -= size
        self.outer_residents.pop(owner, None)
        rows = slice(self.last - life[-1], self.last - life.start + 1)
        self.live[rows] += self.planner.scratch.sizes[owner] * share

    def _cycles(self, length: int) -> Array:
        chip = self.planner.chip
        spare = _USABLE_SHARE * gsram_capacity(chip) - self.live[:length].max(0)
        evicts = spare < sum(self.outer_residents.values())
        # What is evicted costs its neighbour outside the group a trip to DRAM as well.
        dram = self.spilled[:length] + 2 * evicts * self.resident[:length]
        cycles = self.chunks * (_cycles(self.on_chip[:length], dram, chip).sum(0) + self.fixed)
        return np.where(self.possible & (spare >= 0), cycles, np.inf)


def _tiles(sizes: Sequence[int]) -> Array:
    """[shared axis, candidate]. Two neighbours are cut, with one at a time along those outside."""
    found: set[tuple[int, ...]] = set()
    for outer, size in enumerate(sizes):
        for tile in _even_tiles(size):
            found.add((*[1] * outer, tile, *sizes[outer + 1 :]))
            if outer + 2 == len(sizes):
                squarish = (n for n in _even_tiles(sizes[-1]) if _is_squarish(tile, n))
                found.update((*[1] * outer, tile, inner) for inner in squarish)
    tiles = np.array(sorted(found, reverse=True)).T
    chunks = ceil_div(np.array(sizes)[:, None], tiles).prod(0)
    return np.asarray(tiles[:, (chunks > 1) & (chunks <= _MOST_CHUNKS)])


def _is_squarish(height: int, width: int) -> bool:
    return max(height, width) <= _SLENDEREST * min(height, width)


def _even_tiles(size: int) -> set[int]:
    counts = np.rint(1.1 ** np.arange(math.log(size, 1.1) + 1)).astype(int)
    return set(ceil_div(size, counts).tolist())
