"""The routine behind copies, maps and reductions: loops around one formula on vectors.

Its row of arguments holds the extents of the outer loops, of the reduced loops and of the vector
axis; then for each operand, the result first, a pointer and a stride for each of those axes; then
the literals; a pointer to the fault flags; for a gather the count and the stride; and for each
streamed operand how far on its next tile lies.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from llvmlite import ir

from mlu_sim.dtypes import BOOL, FLOAT32, DType, value_range
from mlu_sim.execution.native.arithmetic import REGISTERS, Arithmetic, stored_element
from mlu_sim.execution.native.code import (
    FLOAT,
    I1,
    I8,
    I32,
    I64,
    LANES,
    VOID,
    Routine,
    Value,
    is_vector,
    mangled,
    sequence,
    splat,
    vector,
)
from mlu_sim.formula import Formula
from mlu_sim.isa import Reduction

_ALIGNMENT = I32(1)
_EVERY_LANE = splat(I1, 1)


class Fault(enum.IntEnum):
    """What can go wrong with the data. Each is a byte among a kernel's flags."""

    FLOAT16_OVERFLOW = 0
    BAD_INDEX = 1


class LaneAccess(NamedTuple):
    dtype: DType
    along_vector: Literal["dense", "same", "strided"]


@dataclass(frozen=True)
class LoopNest:
    formula: Formula  # of the inputs, then the literals
    operands: tuple[LaneAccess, ...]
    literals: tuple[DType, ...]
    outer_loops: int
    reduction: Reduction | None = None
    reduced_loops: tuple[int | None, ...] = ()  # a known extent is unrolled
    across_lanes: bool = False  # whether the vector axis is reduced too
    gathers: bool = False  # whether the second input holds indices for the first
    streamed: tuple[int, ...] = ()  # the operands whose next tile is fetched while one is read

    def define(self, module: ir.Module, name: str) -> None:
        _Writer(self, Routine(module, name)).write()


class _Writer:
    def __init__(self, nest: LoopNest, code: Routine) -> None:
        self.nest = nest
        self.code = code
        self.math = Arithmetic(code, self._note_overflow, fused=nest.reduction is not None)
        rank = nest.outer_loops + len(nest.reduced_loops) + 1
        self.extents = code.take(rank)
        self.pointers: list[Value] = []
        self.strides: list[list[Value]] = []
        for _ in nest.operands:
            self.pointers.append(code.take_pointer())
            self.strides.append(code.take(rank))
        self.literals = [self._literal(register) for register in nest.literals]
        self.flags = code.take_pointer()
        self.index_count, self.index_stride = code.take(2) if nest.gathers else (I64(0), I64(0))
        self.onward = dict(zip(nest.streamed, code.take(len(nest.streamed)), strict=True))
        self.faults = {fault: code.variable(splat(I1, 0)) for fault in Fault}
        self.mask = _EVERY_LANE

    def write(self) -> None:
        code = self.code
        with contextlib.ExitStack() as loops:
            pointers = self.pointers
            for axis in range(self.nest.outer_loops):
                pointers = loops.enter_context(self._loop(axis, pointers))
            if self.nest.across_lanes:
                self._reduce_across(pointers)
            else:
                self._each_vector(pointers, lambda at: self._store(self._result(at), at[0]))
        for fault, slot in self.faults.items():
            lanes = code.read(vector(I1), slot)
            with code.if_then(code.call_llvm(I1, f"vector.reduce.or.{mangled(lanes.type)}", lanes)):
                code.write(I8(1), code.offset(self.flags, I64(fault.value)))
        code.finish()

    def _literal(self, register: DType) -> Value:
        code = self.code
        (word,) = code.take(1)
        if register == FLOAT32:
            bits = code.trunc(word, I32)
            return code.broadcast(code.reinterpret(bits, FLOAT))
        return code.broadcast(code.trunc(word, REGISTERS[register]))

    def _note(self, fault: Fault, lanes: Value) -> None:
        code = self.code
        slot = self.faults[fault]
        lanes = code.and_(lanes, self.mask)
        code.write(code.or_(code.read(lanes.type, slot), lanes), slot)

    def _note_overflow(self, lanes: Value) -> None:
        self._note(Fault.FLOAT16_OVERFLOW, lanes)

    def _moved(self, pointers: Sequence[Value], axis: int, index: Value) -> list[Value]:
        code = self.code
        moved = []
        for pointer, strides, operand in zip(
            pointers, self.strides, self.nest.operands, strict=True
        ):
            known = {"dense": I64(operand.dtype.itemsize), "same": I64(0)} if axis < 0 else {}
            stride = known.get(operand.along_vector, strides[axis])
            moved.append(code.offset(pointer, code.mul(index, stride)))
        return moved

    @contextlib.contextmanager
    def _loop(self, axis: int, pointers: Sequence[Value]) -> Iterator[list[Value]]:
        with self.code.loop(self.extents[axis]) as index:
            yield self._moved(pointers, axis, index)

    def _each_vector(self, pointers: list[Value], body: Callable[[list[Value]], None]) -> None:
        code = self.code
        length = self.extents[-1]
        whole, rest = code.and_(length, -LANES), code.and_(length, LANES - 1)
        with code.loop(whole, LANES) as index:
            body(self._moved(pointers, -1, index))
        with code.if_then(code.compare(rest, "!=", 0)):
            limit = code.broadcast(code.trunc(rest, I32))
            self.mask = code.compare(sequence(I32, range(LANES)), "<", limit)
            body(self._moved(pointers, -1, whole))
        self.mask = _EVERY_LANE

    def _each_reduced(
        self, pointers: list[Value], body: Callable[[list[Value]], None], depth: int = 0
    ) -> None:
        axis = self.nest.outer_loops + depth
        loops = self.nest.reduced_loops
        if depth == len(loops):
            body(pointers)
        elif extent := loops[depth]:
            for index in range(extent):
                self._each_reduced(self._moved(pointers, axis, I64(index)), body, depth + 1)
        else:
            with self._loop(axis, pointers) as moved:
                self._each_reduced(moved, body, depth + 1)

    def _result(self, pointers: list[Value]) -> Value:
        if not self.nest.reduction:
            return self._element(pointers)
        total = self.code.variable(self._neutral)
        self._each_reduced(pointers, lambda at: self._accumulate(total, at))
        return self.code.read(self._neutral.type, total)

    def _reduce_across(self, pointers: list[Value]) -> None:
        assert self.nest.reduction
        code = self.code
        total = self.code.variable(self._neutral)
        self._each_reduced(
            pointers, lambda row: self._each_vector(row, lambda at: self._accumulate(total, at))
        )
        lanes = code.read(self._neutral.type, total)
        for distance in (8, 4, 2, 1):
            swapped = code.shuffle(lanes, [lane ^ distance for lane in range(LANES)])
            lanes = self.math.apply(self.nest.reduction, lanes, swapped)
        self._store(lanes, pointers[0])

    @property
    def _neutral(self) -> Value:
        inputs = [operand.dtype for operand in self.nest.operands[1:]]
        register = self.nest.formula.result_register([*inputs, *self.nest.literals])
        assert register != BOOL and self.nest.reduction
        low, high = value_range(register)
        neutral = {"add": 0, "mul": 1, "min": high, "max": low}[self.nest.reduction]
        return splat(REGISTERS[register], neutral)

    def _accumulate(self, total: Value, pointers: list[Value]) -> None:
        assert self.nest.reduction
        code = self.code
        element = self._element(pointers)
        if self.nest.across_lanes:
            element = code.select(self.mask, element, self._neutral)
        so_far = code.read(element.type, total)
        code.write(self.math.apply(self.nest.reduction, so_far, element), total)

    def _element(self, pointers: list[Value]) -> Value:
        if self.nest.gathers:
            inputs = [self._gather(pointers)]
        else:
            inputs = [self._load(i, pointers[i]) for i in range(1, len(pointers))]
        return self.math.evaluate(self.nest.formula, [*inputs, *self.literals])

    def _gather(self, pointers: list[Value]) -> Value:
        code = self.code
        count = self.code.broadcast(self.index_count)
        index = code.sext(self._load(2, pointers[2]), I64)
        index = code.select(code.compare(index, "<", 0), code.add(index, count), index)
        bad = code.not_(code.below(index, count))
        self._note(Fault.BAD_INDEX, bad)
        index = code.select(bad, splat(I64, 0), index)
        distance = code.mul(index, code.broadcast(self.index_stride))
        if self.nest.operands[2].along_vector == "same":
            return self._load(1, code.offset(pointers[1], code.first_lane(distance)))
        distance = code.add(distance, self._lane_offsets(1))
        return self._load(1, code.offset(pointers[1], distance))

    def _lane_offsets(self, position: int) -> Value:
        stride = self.code.broadcast(self.strides[position][-1])
        return self.code.mul(sequence(I64, range(LANES)), stride)

    def _load(self, position: int, pointer: Value) -> Value:
        code = self.code
        dtype, along_vector = self.nest.operands[position]
        element = stored_element(dtype)
        if position in self.onward:
            code.prefetch(code.offset(pointer, self.onward[position]))
        if not is_vector(pointer) and along_vector == "strided":
            pointer = code.offset(pointer, self._lane_offsets(position))
        if not is_vector(pointer) and along_vector == "same":
            raw = code.broadcast(code.read(element, pointer))
        else:
            type_ = vector(element)
            verb = "gather" if is_vector(pointer) else "load"
            name = f"masked.{verb}.{mangled(type_)}.{mangled(pointer.type)}"
            raw = code.call_llvm(type_, name, pointer, _ALIGNMENT, self.mask, splat(element, 0))
        return self.math.widen(raw, dtype)

    def _store(self, value: Value, pointer: Value) -> None:
        code = self.code
        dtype, along_vector = self.nest.operands[0]
        raw = self.math.narrow(value, dtype)
        if along_vector == "same":
            code.write(code.first_lane(raw), pointer)
            return
        if along_vector == "strided":
            pointer = code.offset(pointer, self._lane_offsets(0))
        verb = "scatter" if is_vector(pointer) else "store"
        name = f"masked.{verb}.{mangled(raw.type)}.{mangled(pointer.type)}"
        code.call_llvm(VOID, name, raw, pointer, _ALIGNMENT, self.mask)
