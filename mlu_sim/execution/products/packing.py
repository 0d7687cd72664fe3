"""Copies of filters in the order in which the host's routines read them."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlu_sim.dtypes import BFLOAT16, INT32, UINT16, Array, DType
from mlu_sim.execution.native.code import LANES
from mlu_sim.execution.native.jit import driver
from mlu_sim.execution.native.product import lane_bytes, terms_in_a_lane
from mlu_sim.execution.tables.calls import (
    WORKSPACE,
    NativeCall,
    Pointer,
    Strided,
    is_one,
    tabulate,
    values_at,
)
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.execution.tables.nests import fill_call, loop_call
from mlu_sim.formula import IDENTITY, Formula, register_of
from mlu_sim.isa.index import Ints, ceil_div, greatest, round_up
from mlu_sim.isa.operands import dense_strides
from mlu_sim.rows import distinct_rows

_SIDE_BY_SIDE = Formula.of(lambda low, high: low + high * (1 << 16), 2)


@dataclass(frozen=True)
class Factor:
    """An operand of the matrix unit."""

    values: Strided
    zero: Strided | int

    @property
    def operands(self) -> list[Strided]:
        return [self.values, self.zero] if isinstance(self.zero, Strided) else [self.values]

    def with_operands(self, operands: Sequence[Strided]) -> "Factor":
        return Factor(operands[0], operands[1] if len(operands) > 1 else self.zero)

    @property
    def centred(self) -> Formula:
        zero = self.zero
        if isinstance(zero, Strided):
            return Formula.of(lambda value, zero: value - zero, 2)
        return Formula.of(lambda value: value - zero, 1) if zero else IDENTITY


@dataclass(frozen=True)
class Packing:
    """The last axis of `layout` counts lanes, each of which may hold several channels."""

    layout: Strided
    size: int  # in bytes
    lanes_axis: int
    panel_width: int  # positions along that axis that lie together, with all of their terms
    panel_bytes: int

    def at(self, memory: int, offset: Ints) -> "Packing":
        return replace(self, layout=replace(self.layout, memory=memory, offset=offset))


def in_panels(w: Strided, columns: int, dtype: DType, widest: int) -> Packing:
    """For the product routine, which goes through a panel of columns again for each few rows."""
    together = terms_in_a_lane(dtype)
    lanes = (*w.shape[:-1], ceil_div(w.shape[-1], together))
    extents = list(map(greatest, lanes))
    width = min(int(round_up(extents[columns], LANES)), widest)
    panels = int(ceil_div(extents[columns], width))
    extents[columns] = width
    order = [*range(columns), *range(columns + 1, len(lanes)), columns]
    strides = tuple(step * lane_bytes(dtype) for step in dense_strides(extents, order))
    panel_bytes = math.prod(extents) * lane_bytes(dtype)
    layout = Strided(WORKSPACE, 0, dtype, lanes, strides)
    return Packing(layout, panels * panel_bytes, columns, width, panel_bytes)


def with_lanes_along(w: Strided, axis: int) -> Packing:
    """For a depthwise filter, whose vectors run along its groups."""
    extents = list(map(greatest, w.shape))
    order = [*range(axis), *range(axis + 1, len(extents)), axis]
    dtype = register_of(w.dtype)
    strides = tuple(step * dtype.itemsize for step in dense_strides(extents, order))
    size = math.prod(extents) * dtype.itemsize
    return Packing(Strided(WORKSPACE, 0, dtype, w.shape, strides), size, axis, extents[axis], size)


def is_packed_ahead(w: Factor, memories: Memories) -> bool:
    is_constant = all(operand.memory in memories.constants for operand in w.operands)
    return is_constant and memories.packs_ahead


def _by_panel(w: Factor, packing: Packing) -> Iterator[tuple[list[Strided], Strided]]:
    """The sources and the target of the whole panels, along a new first axis, and of the rest."""
    axis, width = packing.lanes_axis, packing.panel_width
    whole, rest = divmod(packing.layout.shape[axis], width)

    def cut(operand: Strided, panel_step: int, first: Ints, count: Ints, extent: Ints) -> Strided:
        if is_one(operand.shape[axis]):
            return operand.arranged([None, *range(len(operand.shape))])
        part = operand.part(axis, 0, extent)
        offset = part.offset + first * panel_step
        return replace(
            part, offset=offset, shape=(count, *part.shape), strides=(panel_step, *part.strides)
        )

    for panels in ((0, whole, width), (whole, 1, rest)):
        if np.any(panels[1] * panels[2]):
            sources = [cut(own, width * own.strides[axis], *panels) for own in w.operands]
            yield sources, cut(packing.layout, packing.panel_bytes, *panels)


def pack_calls(w: Factor, packing: Packing) -> list[NativeCall]:
    calls = []
    together = terms_in_a_lane(packing.layout.dtype)
    if together > 1 and w.values.dtype == packing.layout.dtype == BFLOAT16:
        return [_pair_call(values, packed) for (values,), packed in _by_panel(w, packing)]
    lanes = packing.layout.shape[-1]
    for (operands, packed), place_in_lane in itertools.product(
        _by_panel(w, packing), range(together)
    ):
        count = ceil_div(w.values.shape[-1] - place_in_lane, together)
        target = replace(packed, offset=packed.offset + place_in_lane * packed.dtype.itemsize)
        sources = [
            own if is_one(own.shape[-1]) else own.part(-1, place_in_lane, count, together)
            for own in operands
        ]
        calls.append(loop_call(target.part(-1, 0, count), sources, w.centred))
        if np.any(count < lanes):
            calls.append(fill_call(target.part(-1, count, lanes - count), 0))
    return calls


def _pair_call(values: Strided, packed: Strided) -> NativeCall:
    """The bits of an even number of terms, a whole lane at a time."""
    lanes, count = replace(packed, dtype=INT32), packed.shape[-1]
    low, high = (values.part(-1, half, count, every=2) for half in range(2))
    if values.strides[-1] == values.dtype.itemsize:
        return loop_call(lanes, [replace(low, dtype=INT32)], IDENTITY)
    return loop_call(lanes, [replace(own, dtype=UINT16) for own in (low, high)], _SIDE_BY_SIDE)


class Piece(NamedTuple):
    """The tiles of a filter that one instruction reads."""

    w: Factor
    packing: Packing  # its layout has an offset for each tile, from the start of the filter
    instances: Array  # by filter, then by tile


def packed_once(w: Factor, packing: Packing, memories: Memories) -> Packing:
    """Each instance's tile is a whole filter."""
    instances = np.arange(max(map(np.size, _varying(w))))
    return packing.at(*packed_in_pieces([Piece(w, packing, instances[:, None])], memories))


def packed_in_pieces(pieces: Sequence[Piece], memories: Memories) -> Pointer:
    """Constant filters are packed ahead of the runs, each distinct one once."""
    size = pieces[0].packing.size
    described = np.hstack([_described(piece) for piece in pieces])
    firsts, which = distinct_rows(described)
    starts = np.arange(len(firsts)) * size

    def fill(array: Array) -> None:
        for piece in pieces:
            _pack_now(piece._replace(instances=piece.instances[firsts]), starts, array, memories)

    forms = tuple(_form(piece, memories) for piece in pieces)
    memory = memories.packed((forms, described[firsts].tobytes()), len(firsts) * size, fill)
    return Pointer(memory, which * size if len(firsts) > 1 else 0)


def _varying(w: Factor) -> list[Ints]:
    return [value for operand in w.operands for value in (operand.offset, *operand.shape)]


def _described(piece: Piece) -> Array:
    """For each filter, where its tiles lie and how large they are."""
    shape = piece.instances.shape
    values = (values_at(value, piece.instances) for value in _varying(piece.w))
    return np.hstack([np.broadcast_to(value, shape) for value in values])


def _form(piece: Piece, memories: Memories) -> Hashable:
    """With where its tiles lie, all that a packed piece depends on."""
    w, packing, _ = piece
    layout = packing.layout
    origins = tuple((id(memories.constants[o.memory]), o.dtype, o.strides) for o in w.operands)
    places = np.asarray(layout.offset).tobytes()
    return origins, w.centred, layout.dtype, layout.strides, places, packing.panel_bytes


def _pack_now(piece: Piece, starts: Array, array: Array, memories: Memories) -> None:
    w, packing, instances = piece
    addresses = np.zeros(memories.count, np.int64)
    addresses[WORKSPACE] = array.ctypes.data
    for operand in w.operands:
        addresses[operand.memory] = memories.constants[operand.memory].ctypes.data
    chosen = instances.ravel()
    offsets = (starts[:, None] + packing.layout.offset).ravel()
    targets = replace(replace(packing.layout, offset=0).at(chosen), offset=offsets)
    sources = w.with_operands([operand.at(chosen) for operand in w.operands])
    for call in pack_calls(sources, replace(packing, layout=targets)):
        rows, _ = tabulate(call, len(chosen))
        positions = rows.ctypes.data + np.arange(len(rows)) * rows.shape[1] * rows.itemsize
        driver()(positions.ctypes.data, len(rows), addresses.ctypes.data)
