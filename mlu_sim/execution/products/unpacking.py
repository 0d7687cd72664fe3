"""The operands of a product in MXFP4 or with 2:4 weights, as plain ones in the workspace."""

from collections.abc import Callable
from dataclasses import replace

from mlu_sim import isa
from mlu_sim.dtypes import FLOAT32, INT32, DType, is_float
from mlu_sim.execution.products.packing import Factor
from mlu_sim.execution.tables.calls import NativeCall, Strided
from mlu_sim.execution.tables.memories import Workspace
from mlu_sim.execution.tables.nests import loop_call
from mlu_sim.formats import MX_BLOCK, SPARSE_GROUP, SPARSE_KEPT, float4_value
from mlu_sim.formula import Formula, Term, apply
from mlu_sim.isa.index import greatest
from mlu_sim.isa.operands import Tile

_PRODUCT = Formula.of(Term.__mul__, 2)
_GROUPS_IN_A_BYTE = 2  # of places


class Unpacker:
    """Collects the calls that have to come before the product's own."""

    def __init__(self, read: Callable[[Tile], Strided], workspace: Workspace) -> None:
        self.calls: list[NativeCall] = []
        self._read, self._workspace = read, workspace

    def factors(self, work: isa.Product, x: Factor, w: Factor) -> tuple[Factor, Factor]:
        if work.w_scales:
            w = Factor(self._from_pairs(w.values), 0)
        if work.w_places:
            w = Factor(self._spread(w.values, self._read(work.w_places)), 0)
        if work.x_scales and work.w_scales:
            x = Factor(self._scaled(x.values, self._read(work.x_scales)), 0)
            w = Factor(self._scaled(w.values, self._read(work.w_scales)), 0)
        return x, w

    def _room(self, like: Strided, dtype: DType, times: int = 1) -> Strided:
        """With the axes in the same order in memory, so that vectors run along both."""
        shape = (*like.shape[:-1], like.shape[-1] * times)
        order = sorted(
            range(len(shape)), key=lambda axis: (greatest(shape[axis]) > 1, -like.strides[axis])
        )
        room = self._workspace.take(dtype, [shape[axis] for axis in order])
        return room.arranged([order.index(axis) for axis in range(len(shape))])

    def _from_pairs(self, pairs: Strided) -> Strided:
        values = self._room(pairs, FLOAT32, times=2)
        for half in range(2):
            target = values.part(-1, half, pairs.shape[-1], every=2)
            self.calls.append(loop_call(target, [pairs], _half_of_a_byte(half)))
        return values

    def _spread(self, kept: Strided, places: Strided) -> Strided:
        values = self._room(kept, FLOAT32 if is_float(kept.dtype) else INT32, times=2)
        count = places.shape[-1]
        for group in range(_GROUPS_IN_A_BYTE):
            first, second = (
                kept.part(-1, group * SPARSE_KEPT + own, count, _GROUPS_IN_A_BYTE * SPARSE_KEPT)
                for own in range(SPARSE_KEPT)
            )
            for place in range(SPARSE_GROUP):
                start, every = group * SPARSE_GROUP + place, _GROUPS_IN_A_BYTE * SPARSE_GROUP
                target = values.part(-1, start, count, every)
                self.calls.append(loop_call(target, [first, second, places], _at(group, place)))
        return values

    def _scaled(self, codes: Strided, scales: Strided) -> Strided:
        values = self._room(codes, FLOAT32)
        by_block = [_in_blocks(codes), scales.arranged([*range(len(scales.shape)), None])]
        self.calls.append(loop_call(_in_blocks(values), by_block, _PRODUCT))
        return values


def _in_blocks(operand: Strided) -> Strided:
    *outer, length = operand.shape
    *steps, step = operand.strides
    shape = (*outer, length // MX_BLOCK, MX_BLOCK)
    return replace(operand, shape=shape, strides=(*steps, step * MX_BLOCK, step))


def _half_of_a_byte(half: int) -> Formula:
    return Formula.of(lambda pair: float4_value((pair & (15 << 4 * half)) * 16.0**-half), 1)


def _at(group: int, place: int) -> Formula:
    """The term at a place of one of the two groups that a byte of places describes."""

    def term(first: Term, second: Term, places: Term) -> Term:
        low, high = (
            apply("select", (places & (3 << shift)).equals(place << shift), kept, 0)
            for kept, shift in ((first, 4 * group), (second, 4 * group + 2))
        )
        return low + high

    return Formula.of(term, 3)
