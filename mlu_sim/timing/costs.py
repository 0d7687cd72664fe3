"""What one instruction costs. The scheduler searches with the same formulas.

Every size may be an array, with an entry for each instance or each candidate tiling.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlu_sim.chip import Chip
from mlu_sim.chip.description import LANE_BYTES
from mlu_sim.chip.dram_kinds import KINDS, DramKind
from mlu_sim.formats import Format
from mlu_sim.formula import PRIMITIVES, Formula
from mlu_sim.isa.index import Ints, ceil_div, larger, round_up, smaller
from mlu_sim.isa.operands import GSRAM

# The stride along an axis of a gather's indices: each is taken to lead somewhere else.
SCATTERED = 1 << 32


class Gemm(NamedTuple):
    """`count` products of [m, k] by [k, n], each for `groups` channel groups side by side."""

    m: Ints
    n: Ints
    k: Ints
    groups: Ints = 1
    count: Ints = 1
    is_sparse: bool = False  # the array gets only two of each four weights

    @property
    def outputs(self) -> Ints:
        return self.count * self.groups * self.m * self.n

    @property
    def macs(self) -> Ints:
        return self.outputs * (self.k // 2 if self.is_sparse else self.k)


def cycles_at(amount: Ints, per_cycle: float) -> Ints:
    cycles = amount / per_cycle
    return np.ceil(cycles).astype(np.int64) if isinstance(cycles, np.ndarray) else math.ceil(cycles)


def _depth(chip: Chip, gemm: Gemm) -> Ints:
    """The sum, in terms of a dense one that takes as long."""
    return cycles_at(gemm.k, chip.matrix.sparse_speedup) if gemm.is_sparse else gemm.k


def _passes(chip: Chip, gemm: Gemm) -> Ints:
    """How often the array is filled anew."""
    matrix = chip.matrix
    m, n, k, groups, count = gemm.m, gemm.n, _depth(chip, gemm), gemm.groups, gemm.count
    if matrix.dataflow == "os":
        return count * groups * ceil_div(m, matrix.rows) * ceil_div(n, matrix.cols)
    # Small groups share a pass, as blocks on the array's diagonal.
    abreast = larger(smaller(matrix.rows // k, matrix.cols // n), 1) if matrix.packs_groups else 1
    return count * ceil_div(groups, abreast) * ceil_div(k, matrix.rows) * ceil_div(n, matrix.cols)


def _streamed(chip: Chip, gemm: Gemm) -> Ints:
    return gemm.m if chip.matrix.dataflow == "ws" else _depth(chip, gemm)


def array_share(chip: Chip, gemm: Gemm) -> float:
    """Of the array's cells, the share that a product gives work. Its sizes are plain numbers."""
    cells = _passes(chip, gemm) * chip.matrix.rows * chip.matrix.cols
    return float(gemm.outputs * _depth(chip, gemm) / (cells * _streamed(chip, gemm)))


def matrix_cycles(chip: Chip, number_format: Format, gemm: Gemm) -> Ints:
    matrix, passes = chip.matrix, _passes(chip, gemm)
    streaming = cycles_at(_streamed(chip, gemm), chip.rate(number_format))
    preload = matrix.rows if matrix.dataflow == "ws" else 0
    skew = matrix.rows + matrix.cols - 2
    if matrix.overlap:
        return passes * larger(streaming, matrix.rows) + preload + skew
    return passes * (preload + streaming + skew)


def vector_cycles(chip: Chip, elements: Ints, passes: int) -> Ints:
    return cycles_at(elements * LANE_BYTES, chip.vector.bytes_per_cycle) * passes


def spilled_passes(chip: Chip, epilogue: Formula) -> int:
    """The passes of an epilogue that the output pipeline leaves to the vector unit."""
    primitives = [PRIMITIVES[step.op] for step in epilogue.steps]
    piped = sum(primitive.passes for primitive in primitives if primitive.in_epilogue)
    return epilogue.passes - min(piped, chip.matrix.epilogue_steps)


def _long_axes(extents: Sequence[Ints], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Each with the length of its step in front, and the innermost first."""
    long = [axis for axis, own in enumerate(extents) if not (isinstance(own, int) and own == 1)]
    return sorted([(abs(strides[axis]), axis) for axis in long])


def run_length(extents: Sequence[Ints], strides: Sequence[int], others: Sequence[Ints]) -> Ints:
    """How many elements in a row lie side by side, both with `strides` and with `others`."""
    run: Ints = 1
    for step, axis in _long_axes(extents, strides):
        joins = (step == run) & (abs(others[axis]) == run)
        if joins is True:
            run = run * extents[axis]
        elif joins is not False:
            run = np.where(joins, run * extents[axis], run)
    return run


class _Runs(NamedTuple):
    number: Ints
    span: Ints  # of each, in bytes


def _runs(extents: Sequence[Ints], strides: Sequence[int], size: int, gap: int) -> _Runs:
    """The stretches that a box covers in memory, where less than `gap` bytes part none."""
    span: Ints = size
    runs: Ints = 1
    for stride, axis in _long_axes(extents, strides):
        step, extent = stride * size, extents[axis]
        joins = step - gap < span
        if joins is not False:
            joins &= runs == 1
        if joins is False:  # as plain numbers stay plain, most axes take no arrays
            runs = runs * extent
        elif joins is True:
            span = span + (extent - 1) * step
        else:
            span = span + joins * ((extent - 1) * step)
            runs = np.where(joins, runs, runs * extent)
    return _Runs(runs, span)


def granule_bytes(chip: Chip, extents: Sequence[Ints], strides: Sequence[int], size: int) -> Ints:
    """The bytes that a shared memory moves for a box: whole granules for each run."""
    granule = chip.dram.granule_bytes
    runs = _runs(extents, strides, size, gap=granule)
    return runs.number * round_up(runs.span, granule)


class Service(NamedTuple):
    """What a copy takes of its channel."""

    bytes: Ints
    cycles: Ints
    turn_cycles: Ints = 0  # more, if it waits behind a copy that goes the other way


class Access(NamedTuple):
    """How a copy falls on its memory."""

    bytes: Ints  # whole granules
    per_row: Ints  # of them, in each row of DRAM that it opens


def access(
    chip: Chip, memory: str, extents: Sequence[Ints], strides: Sequence[int], size: int
) -> Access:
    moved = granule_bytes(chip, extents, strides, size) * (math.prod(extents) > 0)
    kind = kind_of(chip, memory)
    if kind is None:
        return Access(moved, moved)
    nearby = _runs(extents, strides, size, gap=kind.row_bytes)
    rows = nearby.number * larger(nearby.span / kind.row_bytes, 1)
    return Access(moved, moved / larger(rows, 1))


def service(chip: Chip, memory: str, copy: Access, row_sharers: Ints = 1) -> Service:
    """So many copies of the same step open each row together."""
    peak = channel_bandwidth(chip, memory)
    kind = kind_of(chip, memory)
    if kind is None:
        return Service(copy.bytes, cycles_at(copy.bytes, peak))
    share = larger(copy.per_row * row_sharers / kind.opening, kind.scattered)
    cycles = cycles_at(copy.bytes / smaller(share, kind.streaming), peak)
    turn = smaller(copy.bytes * kind.turning, kind.longest_turn) / peak
    turn = np.rint(turn).astype(np.int64) if isinstance(turn, np.ndarray) else round(turn)
    return Service(copy.bytes, cycles, turn)


def streams_alone(kind: DramKind, copy: Access) -> bool:
    """Whether its rows are so full that no other copy can make it faster."""
    per_row = copy.per_row.min() if isinstance(copy.per_row, np.ndarray) else copy.per_row
    return bool(per_row / kind.opening >= kind.streaming)


def kind_of(chip: Chip, memory: str) -> DramKind | None:
    """None for a memory that always gives its peak."""
    return None if memory == GSRAM else KINDS[chip.dram.kind]


def port_cycles(chip: Chip, elements: Ints, size: int, run: Ints, cluster: bool = False) -> Ints:
    """The time for which a copy holds its queue when nothing contends with it."""
    bandwidth = chip.sram.bytes_per_cycle if cluster else chip.port.bytes_per_cycle
    by_runs = cycles_at(elements / run, chip.port.runs_per_cycle)
    return larger(cycles_at(elements * size, bandwidth), by_runs)


def channel_bandwidth(chip: Chip, memory: str) -> float:
    if memory == GSRAM:
        return chip.sram.bytes_per_cycle * chip.clusters
    return chip.dram.bytes_per_cycle * chip.dram.efficiency


def channel_latency(chip: Chip, memory: str) -> int:
    return chip.sram.latency if memory == GSRAM else chip.dram.latency


def launch_cycles(chip: Chip) -> int:
    """What one more kernel with a product costs at least."""
    return chip.barrier_cycles + 2 * chip.sram.latency + chip.matrix.rows + chip.matrix.cols
