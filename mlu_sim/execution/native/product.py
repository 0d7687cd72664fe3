"""The routine behind `matmul` and `conv`.

    out[b, r, n] = sum over t and k of x[b, r, t, k] * w[b, t, k, n]

Batch b, row r and tap t each stand for several axes with any strides, so a convolution reads its
windows where they lie. n is dense and padded to whole vectors in w and out.

Its row of arguments holds the extents of the batch, row and tap axes, of k and of n; for x, w and
out a pointer and a stride for each of those axes but n; and a pointer to room for two tables.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from mlu_sim.dtypes import FLOAT32, FLOAT64, INT16, DType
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
    element_of,
    splat,
    vector,
)
from mlu_sim.execution.native.processor import processor

BLOCK_ROWS = 6
TABLE_ENTRY_BYTES = 16
_PREFETCH_BYTES = 4096  # the processor's own prefetcher stops at the end of each page
# What a lane holds. Two int16 values, neighbours along k, share one.
_LANE = {FLOAT32: FLOAT, FLOAT64: DOUBLE, INT16: I32}


@dataclass(frozen=True)
class ProductRoutine:
    dtype: DType
    batch_axes: int
    row_axes: int
    tap_axes: int

    @property
    def vector_bytes(self) -> int:
        return LANES * (8 if self.dtype == FLOAT64 else 4)

    @property
    def block_vectors(self) -> int:
        """How wide a block of sums fits in the host's registers."""
        return 256 // self.vector_bytes if processor().has_wide_vectors else 1

    def define(self, module: ir.Module, name: str) -> None:
        shapes = itertools.product(range(1, BLOCK_ROWS + 1), range(1, self.block_vectors + 1))
        blocks = {
            (rows, vectors): self._block(module, f"{name}_{rows}x{vectors}", rows, vectors)
            for rows, vectors in shapes
        }
        self._whole(Routine(module, name), blocks)

    def _whole(self, code: Routine, blocks: dict[tuple[int, int], Code]) -> None:
        rank = self.batch_axes + self.row_axes + self.tap_axes + 1
        *extents, columns = code.take(rank + 1)
        x = code.take_pointer()
        x_strides = code.take(rank)
        w = code.take_pointer()
        w_strides = code.take(rank)
        out = code.take_pointer()
        out_strides = code.take(rank)
        rows = slice(self.batch_axes, self.batch_axes + self.row_axes)
        taps = slice(rows.stop, -1)
        row_table = code.take_pointer()
        row_count = _tabulate(code, row_table, extents[rows], x_strides[rows], out_strides[rows])
        tap_table = code.offset(row_table, code.mul(row_count, TABLE_ENTRY_BYTES))
        tap_count = _tabulate(code, tap_table, extents[taps], x_strides[taps], w_strides[taps])
        sums = (tap_table, tap_count, extents[-1], x_strides[-1], w_strides[-1])
        vectors = _ceil(code, columns, I64(LANES))
        row_blocks = _ceil(code, row_count, I64(BLOCK_ROWS))
        with contextlib.ExitStack() as loops:
            for axis in range(self.batch_axes):
                index = loops.enter_context(code.loop(extents[axis]))
                x = code.offset(x, code.mul(index, x_strides[axis]))
                w = code.offset(w, code.mul(index, w_strides[axis]))
                out = code.offset(out, code.mul(index, out_strides[axis]))
            first = loops.enter_context(code.loop(vectors, self.block_vectors))
            width = code.intrinsic("smin", code.sub(vectors, first), I64(self.block_vectors))
            w, out = (code.offset(p, code.mul(first, self.vector_bytes)) for p in (w, out))
            next_row = code.variable(I64(0))
            block = loops.enter_context(code.loop(row_blocks))
            # Blocks of even height: one of a single row would wait on every load of w.
            row = code.read(I64, next_row)
            height = _ceil(code, code.sub(row_count, row), code.sub(row_blocks, block))
            code.write(code.add(row, height), next_row)
            entries = code.offset(row_table, code.mul(row, TABLE_ENTRY_BYTES))
            for (tall, wide), block_code in blocks.items():
                fits = code.and_(code.compare(height, "==", tall), code.compare(width, "==", wide))
                with code.if_then(fits):
                    code.call(block_code.function, [x, w, out, entries, *sums])
        code.finish()

    def _block(self, module: ir.Module, name: str, rows: int, vectors: int) -> Code:
        """Sums for a block of the result, held in registers throughout."""
        code = Code(module, name, *[POINTER] * 5, *[I64] * 4)
        lane = _LANE[self.dtype]
        x, w, out, row_table, tap_table, taps, depth, x_step, w_step = code.parameters
        x_rows = [code.offset(x, code.word(row_table, I64(2 * row))) for row in range(rows)]
        columns = [I64(column * self.vector_bytes) for column in range(vectors)]
        sums = [[code.variable(splat(lane, 0)) for _ in columns] for _ in x_rows]
        with code.loop(taps) as tap:
            entry = code.offset(tap_table, code.mul(tap, TABLE_ENTRY_BYTES))
            x_tap = code.word(entry, I64(0))
            w_tap = code.offset(w, code.word(entry, I64(1)))
            with code.loop(depth) as k:
                along = code.add(x_tap, code.mul(k, x_step))
                w_row = code.offset(w_tap, code.mul(k, w_step))
                weights = [code.read(vector(lane), code.offset(w_row, at)) for at in columns]
                for at in columns:
                    code.prefetch(code.offset(code.offset(w_row, at), I64(_PREFETCH_BYTES)))
                for x_row, slots in zip(x_rows, sums, strict=True):
                    value = code.broadcast(code.read(lane, code.offset(x_row, along)))
                    for weight, slot in zip(weights, slots, strict=True):
                        total = code.read(vector(lane), slot)
                        code.write(_multiply_add(code, value, weight, total), slot)
        for row, slots in enumerate(sums):
            out_row = code.offset(out, code.word(row_table, I64(2 * row + 1)))
            for at, slot in zip(columns, slots, strict=True):
                code.write(code.read(vector(lane), slot), code.offset(out_row, at))
        code.finish()
        return code


def _ceil(code: Code, numerator: Value, denominator: Value) -> Value:
    return code.add(code.udiv(code.sub(numerator, 1), denominator), 1)


def _tabulate(
    code: Code, table: Value, extents: Sequence[Value], *strides: Sequence[Value]
) -> Value:
    """List two operands' offsets at every position along some axes. Return how many there are."""
    count = code.variable(I64(0))
    with contextlib.ExitStack() as loops:
        indices = [loops.enter_context(code.loop(extent)) for extent in extents]
        position = code.read(I64, count)
        entry = code.offset(table, code.mul(position, TABLE_ENTRY_BYTES))
        for column, steps in enumerate(strides):
            offset = I64(0)
            for index, step in zip(indices, steps, strict=True):
                offset = code.add(offset, code.mul(index, step))
            code.write(offset, code.offset(entry, I64(8 * column)))
        code.write(code.add(position, 1), count)
    return code.read(I64, count)


def _multiply_add(code: Code, a: Value, b: Value, total: Value) -> Value:
    if element_of(total) != I32:
        return code.intrinsic("fmuladd", a, b, total)
    # LLVM knows this pattern: it is one instruction with VNNI, and two with AVX2.
    a, b = (code.sext(code.bitcast(pairs, vector(I16, 2 * LANES)), I32) for pairs in (a, b))
    products = code.mul(a, b)
    even, odd = (code.shuffle(products, range(first, 2 * LANES, 2)) for first in (0, 1))
    return code.add(total, code.add(even, odd))
