"""The tables of offsets that the product routine follows, and its calls."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.execution.native.code import LANES, WORD_BYTES
from mlu_sim.execution.native.jit import address_of
from mlu_sim.execution.native.product import (
    BLOCK_ROWS,
    BatchField,
    BlockField,
    HeadField,
    ProductRoutine,
    RunField,
    panel_width,
)
from mlu_sim.execution.products.packing import Packing
from mlu_sim.execution.tables.calls import NativeCall, Pointer
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.isa.index import Ints, ceil_div

_ONE_BATCH = np.zeros((1, len(BatchField)), np.int64)


class Band(NamedTuple):
    """Rows that sum the same terms."""

    x_rows: Array
    out_rows: Array
    runs: Array  # by run, then by RunField


def offsets_along(extents: Sequence[int], strides: Sequence[int]) -> Array:
    """At every position along some axes, in row-major order."""
    offsets = np.zeros(1, np.int64)
    for extent, stride in zip(extents, strides, strict=True):
        if extent != 1:
            offsets = (offsets[:, None] + np.arange(extent) * stride).ravel()
    return offsets


def product_table(
    bands: Sequence[Band], x_step: int, w_step: int, filters: Packing, batches: Array = _ONE_BATCH
) -> Array:
    blocks = [_blocks(band) for band in bands]
    position = len(HeadField) + sum(own.size for own in blocks)
    terms = []
    for band, own in zip(bands, blocks, strict=True):
        own[:, BlockField.RUNS] = position
        position += band.runs.size
        terms += [int(band.runs[:, RunField.LENGTH].sum())] * len(own)
    # The next panel is fetched evenly: in one burst, the first block would wait for the memory.
    vectors = filters.panel_width // LANES
    fetch_step = ceil_div(filters.panel_bytes, max(sum(terms), 1) * vectors)
    all_blocks = np.concatenate(blocks)
    all_blocks[:, BlockField.FETCH_START] = np.cumsum([0, *terms[:-1]]) * vectors * fetch_step
    head = {
        HeadField.BLOCK_COUNT: len(all_blocks),
        HeadField.BATCHES: position,
        HeadField.BATCH_COUNT: len(batches),
        HeadField.X_STEP: x_step,
        HeadField.W_STEP: w_step,
        HeadField.PANEL_BYTES: filters.panel_bytes,
        HeadField.FETCH_STEP: fetch_step,
    }
    runs = (band.runs.ravel() for band in bands)
    words = np.array([head[field] for field in HeadField])
    return np.concatenate([words, all_blocks.ravel(), *runs, batches.ravel()])


def _blocks(band: Band) -> Array:
    """Of even height: one of a single row would wait on every load of w."""
    rows = len(band.x_rows)
    count = ceil_div(rows, BLOCK_ROWS)
    edges = np.arange(count + 1) * rows // count
    members = np.minimum(edges[:-1, None] + np.arange(BLOCK_ROWS), rows - 1)
    blocks = np.empty((count, BlockField.END), np.int64)
    blocks[:, BlockField.HEIGHT] = edges[1:] - edges[:-1]
    blocks[:, BlockField.RUN_COUNT] = len(band.runs)
    blocks[:, BlockField.X_ROWS : BlockField.OUT_ROWS] = band.x_rows[members]
    blocks[:, BlockField.OUT_ROWS :] = band.out_rows[members]
    return blocks


def stored(tables: Sequence[Array], which: Array, memories: Memories) -> Pointer:
    """Where each instance finds its table."""
    starts = np.cumsum([0, *map(len, tables[:-1])]) * WORD_BYTES
    return Pointer(memories.add(np.concatenate(tables)), starts[which] if len(tables) > 1 else 0)


def product_call(
    x: Pointer, filters: Packing, out: Pointer, table: Pointer, columns: Ints, adds: bool = False
) -> NativeCall:
    dtype = filters.layout.dtype
    w = filters.layout.pointer
    start = [address_of(ProductRoutine(dtype, panel_width(dtype) // LANES)), *x]
    return NativeCall([*start, *w, *out, *table, columns, int(adds), *w], streamed=len(start))
