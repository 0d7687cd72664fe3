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

from mlu_sim.dtypes import FLOAT32, FLOAT64, INT16, DType
from mlu_sim.execution.native.code import (
    LANES,
    Code,
    Routine,
    Value,
    i64,
    module,
    sequence,
    splat,
    vector,
)
from mlu_sim.execution.native.processor import processor

BLOCK_ROWS = 6
TABLE_ENTRY_BYTES = 16
_PREFETCH_BYTES = 4096  # the processor's own prefetcher stops at the end of each page
# What a lane holds. Two int16 values, neighbours along k, share one.
_LANE = {FLOAT32: "float", FLOAT64: "double", INT16: "i32"}


@dataclass(frozen=True)
class Product:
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

    def source(self, name: str) -> str:
        shapes = itertools.product(range(1, BLOCK_ROWS + 1), range(1, self.block_vectors + 1))
        blocks = {shape: self._block(f"{name}_{shape[0]}x{shape[1]}", *shape) for shape in shapes}
        return module(self._whole(name, blocks), *blocks.values())

    def _whole(self, name: str, blocks: dict[tuple[int, int], Code]) -> Routine:
        code, rank = Routine(name), self.batch_axes + self.row_axes + self.tap_axes + 1
        *extents, columns = code.take(rank + 1)
        (x, x_strides), (w, w_strides), (out, out_strides) = (
            (code.take_pointer(), code.take(rank)) for _ in range(3)
        )
        rows = slice(self.batch_axes, self.batch_axes + self.row_axes)
        taps = slice(rows.stop, -1)
        row_table = code.take_pointer()
        row_count = _tabulate(code, row_table, extents[rows], x_strides[rows], out_strides[rows])
        tap_table = code.offset(row_table, code.op("mul", row_count, TABLE_ENTRY_BYTES))
        tap_count = _tabulate(code, tap_table, extents[taps], x_strides[taps], w_strides[taps])
        sums = (tap_table, tap_count, extents[-1], x_strides[-1], w_strides[-1])
        vectors, row_blocks = (
            _ceil(code, columns, i64(LANES)),
            _ceil(code, row_count, i64(BLOCK_ROWS)),
        )
        with contextlib.ExitStack() as loops:
            for axis in range(self.batch_axes):
                index = loops.enter_context(code.loop(extents[axis]))
                x, w, out = (
                    code.offset(pointer, code.op("mul", index, strides[axis]))
                    for pointer, strides in ((x, x_strides), (w, w_strides), (out, out_strides))
                )
            first = loops.enter_context(code.loop(vectors, self.block_vectors))
            width = code.intrinsic("smin", code.op("sub", vectors, first), i64(self.block_vectors))
            w, out = (code.offset(p, code.op("mul", first, self.vector_bytes)) for p in (w, out))
            next_row = code.variable(i64(0))
            block = loops.enter_context(code.loop(row_blocks))
            # Blocks of even height: one of a single row would wait on every load of w.
            row = code.load("i64", next_row)
            height = _ceil(code, code.op("sub", row_count, row), code.op("sub", row_blocks, block))
            code.store(code.op("add", row, height), next_row)
            entries = code.offset(row_table, code.op("mul", row, TABLE_ENTRY_BYTES))
            for (tall, wide), function in blocks.items():
                fits = code.op(
                    "and", code.op("icmp eq", height, tall), code.op("icmp eq", width, wide)
                )
                with code.when(fits):
                    code.call("void", function.name, x, w, out, entries, *sums)
        return code

    def _block(self, name: str, rows: int, vectors: int) -> Code:
        """Sums for a block of the result, held in registers throughout."""
        code, lane = Code(name, *["ptr"] * 5, *["i64"] * 4), _LANE[self.dtype]
        x, w, out, row_table, tap_table, taps, depth, x_step, w_step = code.parameters
        x_rows = [code.offset(x, code.word(row_table, i64(2 * row))) for row in range(rows)]
        columns = [i64(column * self.vector_bytes) for column in range(vectors)]
        sums = [[code.variable(splat(lane, 0)) for _ in columns] for _ in x_rows]
        with code.loop(taps) as tap:
            entry = code.offset(tap_table, code.op("mul", tap, TABLE_ENTRY_BYTES))
            x_tap, w_tap = code.word(entry, i64(0)), code.offset(w, code.word(entry, i64(1)))
            with code.loop(depth) as k:
                along = code.op("add", x_tap, code.op("mul", k, x_step))
                w_row = code.offset(w_tap, code.op("mul", k, w_step))
                weights = [code.load(vector(lane), code.offset(w_row, at)) for at in columns]
                for at in columns:
                    code.prefetch(code.offset(code.offset(w_row, at), i64(_PREFETCH_BYTES)))
                for x_row, slots in zip(x_rows, sums, strict=True):
                    value = code.broadcast(code.load(lane, code.offset(x_row, along)))
                    for weight, slot in zip(weights, slots, strict=True):
                        total = code.load(vector(lane), slot)
                        code.store(_multiply_add(code, value, weight, total), slot)
        for row, slots in enumerate(sums):
            out_row = code.offset(out, code.word(row_table, i64(2 * row + 1)))
            for at, slot in zip(columns, slots, strict=True):
                code.store(code.load(vector(lane), slot), code.offset(out_row, at))
        return code


def _ceil(code: Code, numerator: Value, denominator: Value) -> Value:
    return code.op("add", code.op("udiv", code.op("sub", numerator, 1), denominator), 1)


def _tabulate(
    code: Code, table: Value, extents: Sequence[Value], *strides: Sequence[Value]
) -> Value:
    """List two operands' offsets at every position along some axes. Return how many there are."""
    count = code.variable(i64(0))
    with contextlib.ExitStack() as loops:
        indices = [loops.enter_context(code.loop(extent)) for extent in extents]
        position = code.load("i64", count)
        entry = code.offset(table, code.op("mul", position, TABLE_ENTRY_BYTES))
        for column, steps in enumerate(strides):
            offset = i64(0)
            for index, step in zip(indices, steps, strict=True):
                offset = code.op("add", offset, code.op("mul", index, step))
            code.store(offset, code.offset(entry, i64(8 * column)))
        code.store(code.op("add", position, 1), count)
    return code.load("i64", count)


def _multiply_add(code: Code, a: Value, b: Value, total: Value) -> Value:
    if total.element != "i32":
        return code.intrinsic("fmuladd", a, b, total)
    # LLVM knows this pattern: it is one instruction with VNNI, and two with AVX2.
    narrow, wide = vector("i16", 2 * LANES), vector("i32", 2 * LANES)
    halves = [code.emit(narrow, f"bitcast {value} to {narrow}") for value in (a, b)]
    products = code.op("mul", *(code.emit(wide, f"sext {half} to {wide}") for half in halves))
    even, odd = (code.shuffle(products, sequence("i32", range(i, 2 * LANES, 2))) for i in (0, 1))
    return code.op("add", total, code.op("add", even, odd))
