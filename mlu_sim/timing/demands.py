"""What each instance of an instruction asks of the chip."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.formats import Format, product_format
from mlu_sim.isa.index import Index, Ints, larger, smaller
from mlu_sim.isa.operands import DRAM, GSRAM, SRAM, WRAM, Box, Tile
from mlu_sim.isa.program import Table
from mlu_sim.timing import costs
from mlu_sim.timing.interconnect import messages_of
from mlu_sim.trace import Scope
from mlu_sim.verifier.signatures import broadcast_shape

_NO_SERVICE = costs.Service(bytes=0, cycles=0)


class Demand(NamedTuple):
    busy: Ints  # cycles for which it holds its queue, at least
    latency: int = 0  # cycles from leaving the queue to being finished
    channel: str | None = None  # the shared memory that it needs
    service: costs.Service = _NO_SERVICE
    wanted_bytes: Ints = 0  # of those that it moves, without the rest of their granules
    matrix_cycles: Ints = 0
    vector_cycles: Ints = 0
    vector_steps: Ints = 0
    widening_cycles: Ints = 0  # which are among the vector unit's
    macs: Ints = 0
    number_format: Format | None = None
    sent_bytes: int = 0  # to other cards


def demand_of(work: isa.Work, scope: Scope, chip: Chip, row_sharers: Callable[[], Ints]) -> Demand:
    """Few copies need `row_sharers`, which is slow."""
    match work:
        case isa.Load(held=held) if held:
            is_real = scope.value(held) == 0
            if not np.any(is_real):
                return Demand(busy=0)
            return _only_where(is_real, demand_of(replace(work, held=0), scope, chip, row_sharers))
        case isa.Load(tile, box) | isa.Gather(tile, box) | isa.Store(box, tile):
            scattered = work.indices if isinstance(work, isa.Gather) else None
            return _copy(tile, box, scattered, scope, chip, row_sharers)
        case isa.Move(out, source):
            extents = scope.values(out.shape)
            size = out.dtype.itemsize
            run = costs.run_length(extents, out.strides, source.strides)
            elements = _size(out, scope)
            busy = costs.port_cycles(chip, elements, size, run)
            return Demand(busy, chip.sram.latency)
        case isa.Map(out) if out.memory == WRAM:
            elements = _size(out, scope)
            cycles = costs.cycles_at(elements, chip.matrix.widened_per_cycle)
            busy = chip.issue_cycles + cycles
            return Demand(busy, vector_cycles=cycles, vector_steps=elements, widening_cycles=cycles)
        case isa.Map(out):
            return _vector([(_size(out, scope), max(work.formula.passes, 1))], chip)
        case isa.Reduce(out, inputs):
            elements = math.prod(scope.values(broadcast_shape(inputs)))
            finish = work.epilogue.passes + bool(work.partial)
            loads = [(elements, work.formula.passes + 1), (_size(out, scope), finish)]
            return _vector(loads, chip)
    return _product(work, scope, chip)


def demand_of_exchange(exchange: isa.Exchange, chip: Chip) -> Demand:
    """Its latency holds the queue too, since the next exchange may need the result."""
    messages = messages_of(exchange, chip)
    views = [exchange.source, *([exchange.out] if isinstance(exchange, isa.Collective) else [])]
    in_dram = [view for view in views if view.memory != GSRAM]
    channel = DRAM if in_dram else GSRAM
    accesses = (
        costs.access(chip, channel, view.shape, view.strides, view.dtype.itemsize)
        for view in in_dram or views
    )
    services = [costs.service(chip, channel, access) for access in accesses]
    return Demand(
        busy=messages.cycles(chip),
        latency=costs.channel_latency(chip, channel),
        channel=channel,
        service=costs.Service(*map(sum, zip(*services, strict=True))),
        sent_bytes=messages.bytes,
    )


def _only_where(is_real: Ints, copy: Demand) -> Demand:
    return copy._replace(
        busy=copy.busy * is_real,
        service=costs.Service(*(figure * is_real for figure in copy.service)),
        wanted_bytes=copy.wanted_bytes * is_real,
    )


def reading_cycles(table: Table | None, chip: Chip) -> int:
    """By which a kernel's barriers open later: the cores take its table in through their ports."""
    if table is None:
        return 0
    count = len(table.assumed)
    arriving = costs.port_cycles(chip, count, table.view.dtype.itemsize, run=count)
    return costs.channel_latency(chip, table.memory) + int(arriving)


class RowPlace(NamedTuple):
    """Where a copy starts in DRAM, counted from the start of its view."""

    row: Ints
    byte: Ints


def row_place(work: isa.Work, scope: Scope, chip: Chip) -> RowPlace | None:
    """None unless it is a copy in a memory that has rows."""
    box = isa.box_of(work)
    kind = box and costs.kind_of(chip, box.view.memory)
    if not (box and kind):
        return None
    steps = zip(scope.values(box.origin), box.view.strides, strict=True)
    start = sum(position * stride for position, stride in steps) * box.view.dtype.itemsize
    return RowPlace(*divmod(start, kind.row_bytes))


def _size(tile: Tile, scope: Scope) -> Ints:
    return math.prod(scope.values(tile.shape))


def local_bytes(work: isa.Work, scope: Scope) -> Ints:
    """What it reads and writes in the memories of a core or its cluster."""
    tiles = [work.out] if isinstance(work, isa.Gather) else isa.tiles_of(work)
    is_real = scope.value(work.held) == 0 if isinstance(work, isa.Load) else True
    return is_real * sum(_size(tile, scope) * tile.dtype.itemsize for tile in tiles)


def _copy(
    tile: Tile,
    box: Box,
    indices: Tile | None,
    scope: Scope,
    chip: Chip,
    row_sharers: Callable[[], Ints],
) -> Demand:
    view = box.view
    size = tile.dtype.itemsize
    extents = scope.values(tile.shape)
    axes = zip(box.origin, tile.shape, view.shape, strict=True)
    inside = [_overlap(*axis, scope) for axis in axes]
    strides = list(view.strides)
    if indices:
        strides = [
            s if n == 1 else costs.SCATTERED for s, n in zip(strides, indices.shape, strict=True)
        ]
    elements = math.prod(extents)
    access = costs.access(chip, view.memory, inside, strides, size)
    run = costs.run_length(extents, strides, tile.strides)
    kind = costs.kind_of(chip, view.memory)
    sharers = row_sharers() if kind and not costs.streams_alone(kind, access) else 1
    return Demand(
        busy=costs.port_cycles(chip, elements, size, run, cluster=tile.memory == SRAM),
        latency=costs.channel_latency(chip, view.memory),
        channel=GSRAM if view.memory == GSRAM else DRAM,
        service=costs.service(chip, view.memory, access, sharers),
        wanted_bytes=math.prod(inside) * size,
    )


def _overlap(start: Index, extent: Index, limit: int, scope: Scope) -> Ints:
    if scope.stays_within(start, extent, limit):
        return scope.value(extent)
    first = scope.value(start)
    return larger(smaller(first + scope.value(extent), limit) - larger(first, 0), 0)


def _vector(loads: list[tuple[Ints, int]], chip: Chip) -> Demand:
    cycles = sum(costs.vector_cycles(chip, elements, passes) for elements, passes in loads)
    return Demand(
        busy=chip.issue_cycles + cycles,
        vector_cycles=cycles,
        vector_steps=sum(elements * passes for elements, passes in loads),
    )


def _product(work: isa.MatMul | isa.Conv, scope: Scope, chip: Chip) -> Demand:
    out, w = scope.values(work.out.shape), scope.values(work.w.shape)
    depth = scope.value(work.x.shape[-1])
    if isinstance(work, isa.Conv):
        gemm = costs.Gemm(math.prod(out[:-2]), out[-1], math.prod(w[2:-1]) * depth, groups=out[-2])
    else:  # where one filter serves a whole leading axis, that axis is more rows
        filters = math.prod(w[:-2])
        gemm = costs.Gemm(math.prod(out[:-1]) // filters, out[-1], depth, count=filters)
    gemm = gemm._replace(is_sparse=work.w_places is not None)
    number_format = product_format(work.x.dtype, work.w.dtype)
    assert number_format is not None
    matrix = costs.matrix_cycles(chip, number_format, gemm)
    vector = costs.vector_cycles(chip, gemm.outputs, costs.spilled_passes(chip, work.epilogue))
    return Demand(
        busy=chip.issue_cycles + larger(matrix, vector),
        matrix_cycles=matrix,
        vector_cycles=vector,
        vector_steps=gemm.outputs * work.epilogue.passes,
        macs=gemm.macs,
        number_format=number_format,
    )
