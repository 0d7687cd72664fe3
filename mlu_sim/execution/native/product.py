"""The routine behind `matmul` and `conv`.

    for batch in batches:
        for panel of columns n:
            for block in blocks:
                for row in block.rows:
                    out[batch.out + row.out + n] = sum over block.runs, and k < run.length, of
                        x[batch.x + row.x + run.x + k * x_step]
                        * w[batch.w + run.w + k * w_step + n]

The offsets come from a table, so a convolution reads its windows where they lie. n is dense and
padded to whole vectors in out, and within each of the panels that w consists of.

Its row of arguments holds pointers to x, w, out and the table; the number of columns; whether to
add to what `out` holds; and a pointer to the w that comes next.
"""

import contextlib
import enum
import itertools
from dataclasses import dataclass

from llvmlite import ir

from mlu_sim.dtypes import FLOAT64, FLOATS, INT8, INT16, DType, is_float
from mlu_sim.execution.native.code import (
    DOUBLE,
    FLOAT,
    I16,
    I32,
    I64,
    LANES,
    POINTER,
    Code,
    Routine,
    Value,
    sequence,
    splat,
    vector,
)
from mlu_sim.execution.native.processor import processor
from mlu_sim.execution.native.small_floats import WIDENINGS

BLOCK_ROWS = 6
LANE_BYTES = 4  # of x and of the sums, but for float64
# What such a lane holds, by the type of w. Integers that are neighbours along k share one.
# Where w is int8, x is uint8.
_LANE = {**dict.fromkeys(FLOATS, FLOAT), FLOAT64: DOUBLE, INT16: I32, INT8: I32}


class HeadField(enum.IntEnum):
    """The words that a table starts with. Its blocks follow."""

    BLOCK_COUNT = 0
    BATCHES = 1  # the word at which they start
    BATCH_COUNT = 2
    X_STEP = 3
    W_STEP = 4
    PANEL_BYTES = 5
    FETCH_STEP = 6  # how much of the next panel is fetched with each vector of this one


class BlockField(enum.IntEnum):
    HEIGHT = 0
    RUNS = 1  # the word at which they start
    RUN_COUNT = 2
    FETCH_START = 3  # within the next panel
    X_ROWS = 4
    OUT_ROWS = X_ROWS + BLOCK_ROWS
    END = OUT_ROWS + BLOCK_ROWS


class RunField(enum.IntEnum):
    X = 0
    W = 1
    LENGTH = 2


class BatchField(enum.IntEnum):
    X = 0
    W = 1
    OUT = 2


def terms_in_a_lane(dtype: DType) -> int:
    return 1 if is_float(dtype) else max(LANE_BYTES // dtype.itemsize, 1)


def lane_bytes(dtype: DType) -> int:
    """Of w."""
    return terms_in_a_lane(dtype) * dtype.itemsize


def panel_width(dtype: DType) -> int:
    """How many columns of a block of sums fit in the host's registers."""
    if not processor().has_wide_vectors:
        return LANES
    return 2 * LANES if dtype == FLOAT64 else 4 * LANES


@dataclass(frozen=True)
class ProductRoutine:
    dtype: DType
    block_vectors: int  # in a panel

    @property
    def vector_bytes(self) -> int:
        return LANES * max(self.dtype.itemsize, LANE_BYTES)

    def define(self, module: ir.Module, name: str) -> None:
        shapes = itertools.product(range(1, BLOCK_ROWS + 1), range(1, self.block_vectors + 1))
        blocks = {
            (rows, vectors): self._block(module, f"{name}_{rows}x{vectors}", rows, vectors)
            for rows, vectors in shapes
        }
        self._whole(Routine(module, name), blocks)

    def _whole(self, code: Routine, kinds: dict[tuple[int, int], Code]) -> None:
        x, w, out, table = (code.take_pointer() for _ in range(4))
        columns, adds = code.take(2)
        next_w = code.take_pointer()
        head = {field: code.word(table, field) for field in HeadField}
        blocks = code.record(table, len(HeadField), 1)
        batches = code.record(table, head[HeadField.BATCHES], 1)
        vectors = code.udiv(code.add(columns, LANES - 1), LANES)
        with contextlib.ExitStack() as loops:
            number = loops.enter_context(code.loop(head[HeadField.BATCH_COUNT]))
            batch = code.record(batches, number, len(BatchField))
            x = code.offset(x, code.word(batch, BatchField.X))
            w = code.offset(w, code.word(batch, BatchField.W))
            out = code.offset(out, code.word(batch, BatchField.OUT))
            first = loops.enter_context(code.loop(vectors, self.block_vectors))
            width = code.intrinsic("smin", code.sub(vectors, first), I64(self.block_vectors))
            panel_bytes = head[HeadField.PANEL_BYTES]
            w = code.offset(w, code.mul(code.udiv(first, self.block_vectors), panel_bytes))
            out = code.offset(out, code.mul(first, self.vector_bytes))
            # While one panel of w is used, the next is fetched.
            is_last = code.compare(code.add(first, width), "==", vectors)
            ahead = code.select(is_last, next_w, code.offset(w, panel_bytes))
            number = loops.enter_context(code.loop(head[HeadField.BLOCK_COUNT]))
            block = code.record(blocks, number, BlockField.END)
            height = code.word(block, BlockField.HEIGHT)
            for (tall, wide), kind in kinds.items():
                fits = code.and_(code.compare(height, "==", tall), code.compare(width, "==", wide))
                with code.if_then(fits):
                    code.call(kind.function, [x, w, ahead, out, table, block, adds])
        code.finish()

    def _block(self, module: ir.Module, name: str, rows: int, vectors: int) -> Code:
        """Sums for a block of the result, held in registers throughout."""
        code = Code(module, name, *[POINTER] * 6, I64)
        lane = _LANE[self.dtype]
        x, w, ahead, out, table, block, adds = code.parameters
        x_step = code.word(table, HeadField.X_STEP)
        w_step = code.word(table, HeadField.W_STEP)
        fetch_step = code.word(table, HeadField.FETCH_STEP)
        x_rows = [code.offset(x, code.word(block, BlockField.X_ROWS + row)) for row in range(rows)]
        columns = [I64(column * self.vector_bytes) for column in range(vectors)]
        sums = [[code.variable(splat(lane, 0)) for _ in columns] for _ in x_rows]
        fetched = code.variable(code.offset(ahead, code.word(block, BlockField.FETCH_START)))
        runs = code.record(table, code.word(block, BlockField.RUNS), 1)
        with code.loop(code.word(block, BlockField.RUN_COUNT)) as number:
            run = code.record(runs, number, len(RunField))
            x_start = code.word(run, RunField.X)
            w_start = code.offset(w, code.word(run, RunField.W))
            with code.loop(code.word(run, RunField.LENGTH)) as k:
                along = code.add(x_start, code.mul(k, x_step))
                w_row = code.offset(w_start, code.mul(k, w_step))
                weights = [self._weights(code, w_row, number) for number in range(vectors)]
                for _ in columns:
                    code.prefetch(line := code.read(POINTER, fetched))
                    code.write(code.offset(line, fetch_step), fetched)
                for x_row, slots in zip(x_rows, sums, strict=True):
                    value = code.broadcast(code.read(lane, code.offset(x_row, along)))
                    for weight, slot in zip(weights, slots, strict=True):
                        total = code.read(vector(lane), slot)
                        code.write(self._multiply_add(code, value, weight, total), slot)
        out_rows = (
            code.offset(out, code.word(block, BlockField.OUT_ROWS + r)) for r in range(rows)
        )
        places = [code.offset(out_row, at) for out_row in out_rows for at in columns]
        results = list(zip(places, itertools.chain(*sums), strict=True))
        with code.if_then(code.compare(adds, "!=", 0)):
            for place, slot in results:
                terms = code.read(vector(lane), place), code.read(vector(lane), slot)
                code.write((code.add if lane == I32 else code.fadd)(*terms), slot)
        for place, slot in results:
            code.write(code.read(vector(lane), slot), place)
        code.finish()
        return code

    def _weights(self, code: Code, row: Value, number: int) -> Value:
        """That vector of a panel's row, with floats of 16 bits widened."""
        start = code.offset(row, I64(number * LANES * lane_bytes(self.dtype)))
        if self.dtype in WIDENINGS:
            return WIDENINGS[self.dtype](code, code.read(vector(I16), start))
        return code.read(vector(_LANE[self.dtype]), start)

    def _multiply_add(self, code: Code, x: Value, w: Value, total: Value) -> Value:
        if self.dtype == INT16:
            return _add_pairs(code, x, w, total)
        if self.dtype == INT8:
            return _add_fours(code, x, w, total)
        return code.intrinsic("fmuladd", x, w, total)


def _add_pairs(code: Code, x: Value, w: Value, total: Value) -> Value:
    """LLVM knows this pattern: it is one instruction with VNNI, and two with AVX2."""
    x, w = (code.sext(code.bitcast(pairs, vector(I16, 2 * LANES)), I32) for pairs in (x, w))
    products = code.mul(x, w)
    even, odd = (code.shuffle(products, range(first, 2 * LANES, 2)) for first in (0, 1))
    return code.add(total, code.add(even, odd))


def _add_fours(code: Code, x: Value, w: Value, total: Value) -> Value:
    """VNNI's instruction, which LLVM neither finds in a pattern nor splits."""
    lanes = processor().byte_product_lanes
    name = f"x86.avx512.vpdpbusd.{lanes * I32.width}"
    parts = []
    for first in range(0, LANES, lanes):
        operands = (code.shuffle(own, range(first, first + lanes)) for own in (total, x, w))
        parts.append(code.call_llvm(vector(I32, lanes), name, *operands))
    return code.shuffle_vector(parts[0], parts[-1], sequence(I32, range(LANES)))
