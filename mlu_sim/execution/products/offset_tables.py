"""The tables of offsets that the product routine follows, and its calls."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.execution.native.code import LANES, WORD_BYTES
from mlu_sim.execution.native.jit import address_of
from mlu_sim.execution.native.product import (
    BLOCK_ROWS,
    LANE_BYTES,
    BandField,
    HeadField,
    ProductRoutine,
    RunField,
)
from mlu_sim.execution.native.product_band import BandRoutine
from mlu_sim.execution.products.outlet import Outlet
from mlu_sim.execution.products.packing import Packing
from mlu_sim.execution.tables.calls import NativeCall, Pointer
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.isa.index import Ints, ceil_div


class Band(NamedTuple):
    """Rows that sum the same terms."""

    rows: Array  # by row: the offsets of x, out and the extras
    runs: Array  # by run, then by RunField


class Steps(NamedTuple):
    """From one term of a run to the next, in bytes."""

    x: int
    w: int


def offsets_along(extents: Sequence[int], strides: Sequence[int]) -> Array:
    """At every position along some axes, in row-major order."""
    offsets = np.zeros(1, np.int64)
    for extent, stride in zip(extents, strides, strict=True):
        if extent != 1:
            offsets = (offsets[:, None] + np.arange(extent) * stride).ravel()
    return offsets


def product_table(
    bands: Sequence[Band],
    steps: Steps,
    filters: Packing,
    columns: int,
    outlet: Outlet,
    batches: Array | None = None,
) -> Array:
    """A batch has the offsets of w, x, out and the extras."""
    if batches is None:
        batches = np.zeros((1, 2 + len(outlet.operands)), np.int64)
    parts = [part for band in bands for part in _of_one_height(band)]
    panels = ceil_div(columns, filters.panel_width)
    widths = min(columns, filters.panel_width), columns - (panels - 1) * filters.panel_width
    terms = [len(blocks) * int(runs[:, RunField.LENGTH].sum()) for blocks, runs in parts]
    # The next panel is fetched evenly: in one burst, the first block would wait for the memory.
    vectors = filters.panel_width // LANES
    fetch_step = ceil_div(filters.panel_bytes, max(sum(terms), 1) * vectors)
    dtype, is_dense = filters.layout.dtype, steps.x == LANE_BYTES
    records = []
    position = len(HeadField) + len(parts) * len(BandField)
    for number, (blocks, runs) in enumerate(parts):
        count, height, _ = blocks.shape
        routines = (BandRoutine(dtype, height, width, outlet.finish, is_dense) for width in widths)
        routine, last_routine = map(address_of, routines)
        record = {
            BandField.ROUTINE: routine,
            BandField.LAST_ROUTINE: last_routine,
            BandField.ROWS: position,
            BandField.BLOCK_COUNT: count,
            BandField.RUNS: position + blocks.size,
            BandField.RUN_COUNT: len(runs),
            BandField.FETCH_START: sum(terms[:number]) * vectors * fetch_step,
        }
        records += [record[field] for field in BandField]
        position += blocks.size + runs.size
    head = {
        HeadField.BAND_COUNT: len(parts),
        HeadField.BATCHES: position,
        HeadField.BATCH_COUNT: len(batches),
        HeadField.BATCH_WORDS: batches.shape[1],
        HeadField.X_STEP: steps.x,
        HeadField.W_STEP: steps.w,
        HeadField.PANEL_COUNT: panels,
        HeadField.PANEL_WIDTH: filters.panel_width,
        HeadField.PANEL_BYTES: filters.panel_bytes,
        HeadField.FETCH_STEP: fetch_step,
    }
    words = np.array([*(head[field] for field in HeadField), *records], np.int64)
    arrays = (array.ravel() for part in parts for array in part)
    return np.concatenate([words, *arrays, batches.ravel()])


def _of_one_height(band: Band) -> Iterator[tuple[Array, Array]]:
    """Blocks of rows, with their runs. Their heights are even, since a single row would be slow."""
    rows, words = band.rows.shape
    height, taller = divmod(rows, max(ceil_div(rows, BLOCK_ROWS), 1))
    edge = taller * (height + 1)
    for part, own_height in ((band.rows[:edge], height + 1), (band.rows[edge:], height)):
        if len(part):
            yield part.reshape(-1, own_height, words), band.runs


def stored(tables: Sequence[Array], which: Array, memories: Memories) -> Pointer:
    """Where each instance finds its table."""
    starts = np.cumsum([0, *map(len, tables[:-1])]) * WORD_BYTES
    return Pointer(memories.add(np.concatenate(tables)), starts[which] if len(tables) > 1 else 0)


def product_call(x: Pointer, w: Pointer, table: Pointer, outlet: Sequence[Ints]) -> NativeCall:
    start = [address_of(ProductRoutine()), *x]
    return NativeCall([*start, *w, *w, *table, *outlet], streamed=len(start))
