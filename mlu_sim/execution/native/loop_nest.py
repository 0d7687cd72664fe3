"""The routine behind copies, maps and reductions: loops around one formula on vectors.

Its row of arguments holds the extents of the outer loops, of the reduced loops and of the vector
axis; then for each operand, the result first, a pointer and a stride for each of those axes; then
the literals; a pointer to the fault flags; and for a gather the count and the stride.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mlu_sim.dtypes import BOOL, FLOAT32, DType, value_range
from mlu_sim.execution.native.arithmetic import REGISTERS, Arithmetic, stored_element
from mlu_sim.execution.native.code import (
    LANES,
    Routine,
    Value,
    i64,
    mangled,
    module,
    sequence,
    splat,
    vector,
)
from mlu_sim.formula import Formula
from mlu_sim.isa import Reduction

_ALIGNMENT = Value("i32", "1")
_EVERY_LANE = splat("i1", 1)


class Fault(enum.IntEnum):
    """What can go wrong with the data. Each is a byte among a kernel's flags."""

    FLOAT16_OVERFLOW = 0
    BAD_INDEX = 1


class Operand(NamedTuple):
    dtype: DType
    along_vector: Literal["dense", "same", "strided"]


@dataclass(frozen=True)
class LoopNest:
    formula: Formula  # of the inputs, then the literals
    operands: tuple[Operand, ...]
    literals: tuple[DType, ...]
    outer_loops: int
    reduction: Reduction | None = None
    reduced_loops: tuple[int | None, ...] = ()  # a known extent is unrolled
    across_lanes: bool = False  # whether the vector axis is reduced too
    gathers: bool = False  # whether the second input holds indices for the first

    def source(self, name: str) -> str:
        return module(_Writer(self, name).write())


class _Writer:
    def __init__(self, nest: LoopNest, name: str) -> None:
        self.nest, self.code = nest, Routine(name)
        code, rank = self.code, nest.outer_loops + len(nest.reduced_loops) + 1
        self.math = Arithmetic(code, self._note_overflow, fused=nest.reduction is not None)
        self.extents = code.take(rank)
        taken = [(code.take_pointer(), code.take(rank)) for _ in nest.operands]
        self.pointers, self.strides = [pair[0] for pair in taken], [pair[1] for pair in taken]
        self.literals = [self._literal(register) for register in nest.literals]
        self.flags = code.take_pointer()
        self.index_count, self.index_stride = code.take(2) if nest.gathers else (i64(0), i64(0))
        self.faults = {fault: code.variable(splat("i1", 0)) for fault in Fault}
        self.mask = _EVERY_LANE

    def write(self) -> Routine:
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
            lanes = code.load(vector("i1"), slot)
            with code.when(code.call("i1", f"llvm.vector.reduce.or.{mangled(lanes.type)}", lanes)):
                code.store(Value("i8", "1"), code.offset(self.flags, i64(fault)))
        return code

    def _literal(self, register: DType) -> Value:
        code, (word,) = self.code, self.code.take(1)
        if register == FLOAT32:
            bits = code.convert("trunc", word, "i32")
            return code.broadcast(code.convert("bitcast", bits, "float"))
        return code.broadcast(code.convert("trunc", word, REGISTERS[register]))

    def _note(self, fault: Fault, lanes: Value) -> None:
        code, slot = self.code, self.faults[fault]
        lanes = code.op("and", lanes, self.mask)
        code.store(code.op("or", code.load(lanes.type, slot), lanes), slot)

    def _note_overflow(self, lanes: Value) -> None:
        self._note(Fault.FLOAT16_OVERFLOW, lanes)

    def _moved(self, pointers: Sequence[Value], axis: int, index: Value) -> list[Value]:
        code, moved = self.code, []
        for pointer, strides, operand in zip(
            pointers, self.strides, self.nest.operands, strict=True
        ):
            known = {"dense": i64(operand.dtype.itemsize), "same": i64(0)} if axis < 0 else {}
            stride = known.get(operand.along_vector, strides[axis])
            moved.append(code.offset(pointer, code.op("mul", index, stride)))
        return moved

    @contextlib.contextmanager
    def _loop(self, axis: int, pointers: Sequence[Value]) -> Iterator[list[Value]]:
        with self.code.loop(self.extents[axis]) as index:
            yield self._moved(pointers, axis, index)

    def _each_vector(self, pointers: list[Value], body: Callable[[list[Value]], None]) -> None:
        code, length = self.code, self.extents[-1]
        whole, rest = code.op("and", length, -LANES), code.op("and", length, LANES - 1)
        with code.loop(whole, LANES) as index:
            body(self._moved(pointers, -1, index))
        with code.when(code.op("icmp ne", rest, 0)):
            limit = code.broadcast(code.convert("trunc", rest, "i32"))
            self.mask = code.op("icmp slt", sequence("i32", range(LANES)), limit)
            body(self._moved(pointers, -1, whole))
        self.mask = _EVERY_LANE

    def _each_reduced(
        self, pointers: list[Value], body: Callable[[list[Value]], None], depth: int = 0
    ) -> None:
        axis, loops = self.nest.outer_loops + depth, self.nest.reduced_loops
        if depth == len(loops):
            body(pointers)
        elif extent := loops[depth]:
            for index in range(extent):
                self._each_reduced(self._moved(pointers, axis, i64(index)), body, depth + 1)
        else:
            with self._loop(axis, pointers) as moved:
                self._each_reduced(moved, body, depth + 1)

    def _result(self, pointers: list[Value]) -> Value:
        if not self.nest.reduction:
            return self._element(pointers)
        total = self.code.variable(self._neutral)
        self._each_reduced(pointers, lambda at: self._accumulate(total, at))
        return self.code.load(self._neutral.type, total)

    def _reduce_across(self, pointers: list[Value]) -> None:
        assert self.nest.reduction
        code, total = self.code, self.code.variable(self._neutral)
        self._each_reduced(
            pointers, lambda row: self._each_vector(row, lambda at: self._accumulate(total, at))
        )
        lanes = code.load(self._neutral.type, total)
        for distance in (8, 4, 2, 1):
            partners = ", ".join(f"i32 {lane ^ distance}" for lane in range(LANES))
            swapped = code.shuffle(lanes, Value(vector("i32"), f"<{partners}>"))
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
        code, element = self.code, self._element(pointers)
        if self.nest.across_lanes:
            element = code.select(self.mask, element, self._neutral)
        so_far = code.load(element.type, total)
        code.store(self.math.apply(self.nest.reduction, so_far, element), total)

    def _element(self, pointers: list[Value]) -> Value:
        if self.nest.gathers:
            inputs = [self._gather(pointers)]
        else:
            inputs = [self._load(i, pointers[i]) for i in range(1, len(pointers))]
        return self.math.evaluate(self.nest.formula, [*inputs, *self.literals])

    def _gather(self, pointers: list[Value]) -> Value:
        code, count = self.code, self.code.broadcast(self.index_count)
        index = code.convert("sext", self._load(2, pointers[2]), "i64")
        index = code.select(code.op("icmp slt", index, 0), code.op("add", index, count), index)
        bad = code.op("icmp uge", index, count)
        self._note(Fault.BAD_INDEX, bad)
        index = code.select(bad, splat("i64", 0), index)
        distance = code.op("mul", index, code.broadcast(self.index_stride))
        if self.nest.operands[2].along_vector == "same":
            first = code.emit("i64", f"extractelement {distance}, i32 0")
            return self._load(1, code.offset(pointers[1], first))
        distance = code.op("add", distance, self._lane_offsets(1))
        return self._load(1, code.offset(pointers[1], distance))

    def _lane_offsets(self, position: int) -> Value:
        stride = self.code.broadcast(self.strides[position][-1])
        return self.code.op("mul", sequence("i64", range(LANES)), stride)

    def _load(self, position: int, pointer: Value) -> Value:
        code, (dtype, along_vector) = self.code, self.nest.operands[position]
        element = stored_element(dtype)
        if pointer.type == "ptr" and along_vector == "strided":
            pointer = code.offset(pointer, self._lane_offsets(position))
        if pointer.type == "ptr" and along_vector == "same":
            raw = code.broadcast(code.load(element, pointer))
        else:
            type_, verb = vector(element), "load" if pointer.type == "ptr" else "gather"
            name = f"llvm.masked.{verb}.{mangled(type_)}.{mangled(pointer.type)}"
            raw = code.call(type_, name, pointer, _ALIGNMENT, self.mask, splat(element, 0))
        return self.math.widen(raw, dtype)

    def _store(self, value: Value, pointer: Value) -> None:
        code, (dtype, along_vector) = self.code, self.nest.operands[0]
        raw = self.math.narrow(value, dtype)
        if along_vector == "same":
            code.store(code.emit(raw.element, f"extractelement {raw}, i32 0"), pointer)
            return
        if along_vector == "strided":
            pointer = code.offset(pointer, self._lane_offsets(0))
        verb = "store" if pointer.type == "ptr" else "scatter"
        name = f"llvm.masked.{verb}.{mangled(raw.type)}.{mangled(pointer.type)}"
        code.call("void", name, raw, pointer, _ALIGNMENT, self.mask)
