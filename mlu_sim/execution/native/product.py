"""The routine behind `matmul` and `conv`.

    for batch in batches:
        for panel of columns n:
            for band in bands:
                for row in band.rows:
                    total = sum over band.runs, and k < run.length, of
                        x[batch.x + row.x + run.x + k * x_step]
                        * w[batch.w + run.w + k * w_step + n]
                    out[batch.out + row.out + n] = epilogue(total, *extras)

The offsets come from a table, so a convolution reads its windows where they lie. n is dense and
padded to whole vectors within each of the panels that w consists of.

Its row of arguments holds pointers to x, w, the w that comes next and the table. The rest is for
the routines of the bands.
"""

import contextlib
import enum
from dataclasses import dataclass

from llvmlite import ir

from mlu_sim.dtypes import BFLOAT16, FLOAT64, DType, is_float
from mlu_sim.execution.native.code import LANES, Routine
from mlu_sim.execution.native.processor import processor

BLOCK_ROWS = 6
LANE_BYTES = 4  # of x and of the sums, but for float64


class HeadField(enum.IntEnum):
    """The words that a table starts with. Its bands follow."""

    BAND_COUNT = 0
    BATCHES = 1  # the word at which they start
    BATCH_COUNT = 2
    BATCH_WORDS = 3  # the offsets of w, x, out and the extras
    X_STEP = 4
    W_STEP = 5
    PANEL_COUNT = 6
    PANEL_WIDTH = 7
    PANEL_BYTES = 8
    FETCH_STEP = 9  # how much of the next panel is fetched with each vector of this one


class BandField(enum.IntEnum):
    """Of blocks of rows that have one height, and sum the same terms."""

    ROUTINE = 0
    LAST_ROUTINE = 1  # for the last panel, which may be narrower
    ROWS = 2  # the word at which they start. Each has the offsets of x, out and the extras.
    BLOCK_COUNT = 3
    RUNS = 4  # the word at which they start
    RUN_COUNT = 5
    FETCH_START = 6  # within the next panel


class RunField(enum.IntEnum):
    X = 0
    W = 1
    LENGTH = 2


def terms_in_a_lane(dtype: DType) -> int:
    if dtype == BFLOAT16 and processor().multiplies_bfloat16:
        return 2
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
    def define(self, module: ir.Module, name: str) -> None:
        code = Routine(module, name)
        x, w, next_w, table = (code.take_pointer() for _ in range(4))
        head = {field: code.word(table, field) for field in HeadField}
        bands = code.record(table, len(HeadField), 1)
        batches = code.record(table, head[HeadField.BATCHES], 1)
        with contextlib.ExitStack() as loops:
            number = loops.enter_context(code.loop(head[HeadField.BATCH_COUNT]))
            batch = code.record(batches, code.mul(number, head[HeadField.BATCH_WORDS]), 1)
            panel = loops.enter_context(code.loop(head[HeadField.PANEL_COUNT]))
            passed = code.mul(panel, head[HeadField.PANEL_BYTES])
            w = code.offset(w, code.add(code.word(batch, 0), passed))
            column = code.mul(panel, head[HeadField.PANEL_WIDTH])
            # While one panel of w is used, the next is fetched.
            is_last = code.compare(code.add(panel, 1), "==", head[HeadField.PANEL_COUNT])
            ahead = code.select(is_last, next_w, code.offset(w, head[HeadField.PANEL_BYTES]))
            number = loops.enter_context(code.loop(head[HeadField.BAND_COUNT]))
            band = code.record(bands, number, len(BandField))
            choices = BandField.LAST_ROUTINE, BandField.ROUTINE
            routine = code.select(is_last, *(code.record(band, field, 1) for field in choices))
            code.hand_on(routine, x, w, ahead, table, band, code.record(batch, 1, 1), column)
        code.finish()
