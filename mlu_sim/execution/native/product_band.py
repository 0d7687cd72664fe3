"""One band of a product, for one panel. A block's sums stay in registers until they are results.

Its row of arguments holds pointers to out and to the extras, the literals, and a pointer to the
fault flags.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from llvmlite import ir

from mlu_sim.dtypes import BFLOAT16, FLOAT64, FLOATS, INT8, INT16, DType
from mlu_sim.execution.native import bfloat_pairs
from mlu_sim.execution.native.arithmetic import Arithmetic
from mlu_sim.execution.native.code import (
    DOUBLE,
    FLOAT,
    I1,
    I16,
    I32,
    I64,
    LANES,
    POINTER,
    Code,
    Routine,
    Value,
    sequence,
    vector,
)
from mlu_sim.execution.native.faults import Fault, Faults
from mlu_sim.execution.native.nest_operands import EVERY_LANE, VECTOR_AXIS, LaneAccess, Operand
from mlu_sim.execution.native.processor import processor
from mlu_sim.execution.native.product import (
    LANE_BYTES,
    BandField,
    HeadField,
    RunField,
    lane_bytes,
    terms_in_a_lane,
)
from mlu_sim.execution.native.small_floats import WIDENINGS
from mlu_sim.formula import Formula
from mlu_sim.isa.index import round_up

ROW_AXIS = 0
# What a lane holds, by the type of w. Integers that are neighbours along k share one,
# and on some hosts so do two bfloat16. Where w is int8, x is uint8.
_LANE = {**dict.fromkeys(FLOATS, FLOAT), FLOAT64: DOUBLE, INT16: I32, INT8: I32}


class Finish(NamedTuple):
    """What becomes of the sums."""

    epilogue: Formula  # of the sum, the extras, then its literals
    operands: tuple[LaneAccess, ...]  # out and the extras
    literals: tuple[DType, ...]


@dataclass(frozen=True)
class BandRoutine:
    dtype: DType  # of w
    height: int  # of a block
    columns: int
    finish: Finish
    x_is_dense: bool  # along a run. The rows then share one index.

    def define(self, module: ir.Module, name: str) -> None:
        _Writer(self, Routine(module, name, *[POINTER] * 6, I64)).write()


class _Term(NamedTuple):
    along_x: Value  # in bytes, from the start of each row
    w_row: Value
    left: Value  # of its run, with itself


_MultiplyAdd: TypeAlias = Callable[[Code, Value, Value, Value], Value]  # x, w and the sums


class _Writer:
    def __init__(self, band: BandRoutine, code: Routine) -> None:
        self.band, self.code = band, code
        x, self.w, ahead, self.table, self.record, batch, column = code.more
        self.is_in_pairs = band.dtype == BFLOAT16 and terms_in_a_lane(band.dtype) > 1
        self.sum_lane = _LANE[band.dtype]
        self.lane = I32 if self.is_in_pairs else self.sum_lane
        self.faults, self.mask = Faults(code), EVERY_LANE
        self.math = Arithmetic(code, self._note_overflow)
        self.operands = [Operand(access, 0, code, self.math) for access in band.finish.operands]
        self.literals = self.math.literals(
            code.take(len(band.finish.literals)), band.finish.literals
        )
        starts = [x, *(own.moved(own.start, VECTOR_AXIS, column) for own in self.operands)]
        self.starts = [code.offset(start, code.word(batch, n)) for n, start in enumerate(starts)]
        self.fetched = code.variable(code.offset(ahead, self._field(BandField.FETCH_START)))
        self.vectors = _vectors_of(band)
        steps = HeadField.X_STEP, HeadField.W_STEP, HeadField.FETCH_STEP
        x_step, self.w_step, self.fetch_step = (code.word(self.table, field) for field in steps)
        self.x_step = I64(LANE_BYTES) if band.x_is_dense else x_step
        self.runs = code.record(self.table, self._field(BandField.RUNS), 1)
        self.run_count = self._field(BandField.RUN_COUNT)

    def write(self) -> None:
        code, height, words = self.code, self.band.height, len(self.starts)
        blocks = code.record(self.table, self._field(BandField.ROWS), 1)
        w_has_tiny = self._w_has_tiny() if self.is_in_pairs else None
        with code.loop(self._field(BandField.BLOCK_COUNT)) as number:
            block = code.record(blocks, number, height * words)
            rows = [code.record(block, row, words) for row in range(height)]
            x_rows = [self._start_of(0, row) for row in rows]
            zeros = [vector(self.sum_lane, len(own))(None) for own in self.vectors]
            sums = [list(map(code.variable, zeros)) for _ in rows]
            if w_has_tiny is None:
                of_integers = {INT16: _add_pairs, INT8: _add_fours}
                self._sum(x_rows, sums, of_integers.get(self.band.dtype, _add_floats))
            else:
                has_tiny = code.or_(w_has_tiny, self._x_has_tiny(x_rows))
                with code.if_else(has_tiny, likely=False) as (with_tiny, without):
                    with with_tiny:
                        self._sum(x_rows, sums, bfloat_pairs.add_in_float32)
                    with without:
                        self._sum(x_rows, sums, bfloat_pairs.add_in_one_step)
            for columns, slots in zip(self.vectors, zip(*sums, strict=True), strict=True):
                self._finish(rows, columns, slots)
        self.faults.report(code.take_pointer())
        code.finish()

    @contextlib.contextmanager
    def _terms(self, step: int = 1) -> Iterator[_Term]:
        """The loops over the runs and along each."""
        code = self.code
        with code.loop(self.run_count) as number:
            run = code.record(self.runs, number, len(RunField))
            x_start, w_start, length = (code.word(run, field) for field in RunField)
            with code.loop(length, step) as k:
                w_row = code.offset(code.offset(self.w, w_start), code.mul(k, self.w_step))
                yield _Term(code.add(x_start, code.mul(k, self.x_step)), w_row, code.sub(length, k))

    def _w_has_tiny(self) -> Value:
        watch = bfloat_pairs.TinyWatch(self.code)
        with self._terms() as term:
            for columns in self.vectors:
                watch.see(self._weights(term.w_row, columns.start))
        return watch.saw_one()

    def _x_has_tiny(self, x_rows: Sequence[Value]) -> Value:
        code, watch = self.code, bfloat_pairs.TinyWatch(self.code)
        if not self.band.x_is_dense:
            return I1(1)  # for all that is known
        with self._terms(step=LANES) as term:
            mask = code.first_lanes(term.left)
            for x_row in x_rows:
                watch.see(code.read_lanes(I32, code.offset(x_row, term.along_x), mask))
        return watch.saw_one()

    def _field(self, field: BandField) -> Value:
        return self.code.word(self.record, field)

    def _start_of(self, number: int, row: Value) -> Value:
        """In x, out or an extra."""
        return self.code.offset(self.starts[number], self.code.word(row, number))

    def _note_overflow(self, lanes: Value) -> None:
        self.faults.note(Fault.FLOAT16_OVERFLOW, lanes, self.mask)

    def _fetch_ahead(self) -> None:
        code = self.code
        for _ in self.vectors:
            code.prefetch(line := code.read(POINTER, self.fetched))
            code.write(code.offset(line, self.fetch_step), self.fetched)

    def _sum(
        self, x_rows: Sequence[Value], sums: Sequence[Sequence[Value]], multiply_add: _MultiplyAdd
    ) -> None:
        code = self.code
        with self._terms() as term:
            self._fetch_ahead()
            weights = [
                code.shuffle(self._weights(term.w_row, columns.start), range(len(columns)))
                for columns in self.vectors
            ]
            for x_row, slots in zip(x_rows, sums, strict=True):
                values = code.broadcast(code.read(self.lane, code.offset(x_row, term.along_x)))
                for weight, slot in zip(weights, slots, strict=True):
                    lanes = weight.type.count
                    total = code.read(vector(self.sum_lane, lanes), slot)
                    value = code.shuffle(values, range(lanes))
                    code.write(multiply_add(code, value, weight, total), slot)

    def _weights(self, row: Value, column: int) -> Value:
        """A vector of a panel's row, with single floats of 16 bits widened."""
        code, dtype = self.code, self.band.dtype
        start = code.offset(row, I64(column * lane_bytes(dtype)))
        if dtype in WIDENINGS and not self.is_in_pairs:
            return WIDENINGS[dtype](code, code.read(vector(I16), start))
        return code.read(vector(self.lane), start)

    def _finish(self, rows: Sequence[Value], columns: range, slots: Sequence[Value]) -> None:
        """One vector of each row."""
        self.mask = sequence(
            I1, (columns.start + lane < self.band.columns for lane in range(LANES))
        )
        out, *extras = self.operands

        def place(operand: Operand, row: Value) -> Value:
            start = self._start_of(1 + self.operands.index(operand), row)
            return operand.moved(start, VECTOR_AXIS, I64(columns.start))

        def load(extra: Operand, row: Value) -> Value:
            return extra.load(place(extra, row), self.mask)

        shared = {own: load(own, rows[0]) for own in extras if ROW_AXIS in own.access.still}
        for row, slot in zip(rows, slots, strict=True):
            total = self.code.read(vector(self.sum_lane, len(columns)), slot)
            total = self.code.shuffle(total, (lane % len(columns) for lane in range(LANES)))
            values = [shared.get(extra) or load(extra, row) for extra in extras]
            result = self.math.evaluate(self.band.finish.epilogue, [total, *values, *self.literals])
            out.store(result, place(out, row), self.mask)


def _vectors_of(band: BandRoutine) -> list[range]:
    """The columns of each. A last one is only half as long if that saves a register."""
    is_split = not processor().has_wide_vectors
    end = round_up(band.columns, LANES // 2 if is_split else LANES)
    return [range(first, min(first + LANES, end)) for first in range(0, end, LANES)]


def _add_floats(code: Code, x: Value, w: Value, total: Value) -> Value:
    return code.intrinsic("fmuladd", x, w, total)


def _add_pairs(code: Code, x: Value, w: Value, total: Value) -> Value:
    """LLVM knows this pattern: it is one instruction with VNNI, and two with AVX2."""
    halves = 2 * total.type.count
    x, w = (code.sext(code.bitcast(pairs, vector(I16, halves)), I32) for pairs in (x, w))
    products = code.mul(x, w)
    even, odd = (code.shuffle(products, range(first, halves, 2)) for first in (0, 1))
    return code.add(total, code.add(even, odd))


def _add_fours(code: Code, x: Value, w: Value, total: Value) -> Value:
    """VNNI's instruction, which LLVM neither finds in a pattern nor splits."""
    lanes = processor().byte_product_lanes
    name = f"x86.avx512.vpdpbusd.{lanes * I32.width}"
    parts = []
    for first in range(0, total.type.count, lanes):
        operands = (code.shuffle(own, range(first, first + lanes)) for own in (total, x, w))
        parts.append(code.call_llvm(vector(I32, lanes), name, *operands))
    return code.shuffle_vector(parts[0], parts[-1], sequence(I32, range(total.type.count)))
