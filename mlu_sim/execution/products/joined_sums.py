"""A kernel's chains as long sums: the rows of x, the terms of a row, and the packed filters."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlu_sim.dtypes import BFLOAT16, FLOAT8S, FLOAT16, INT8, INT64, UINT8, Array, DType
from mlu_sim.execution.native.processor import processor
from mlu_sim.execution.native.product import panel_width, terms_in_a_lane
from mlu_sim.execution.products.byte_sums import Excess, excess_of, multiplies_as_bytes
from mlu_sim.execution.products.offset_tables import offsets_along
from mlu_sim.execution.products.packing import (
    Factor,
    Packing,
    Piece,
    in_panels,
    is_packed_ahead,
    packed_in_pieces,
)
from mlu_sim.execution.products.staging import Copy, stage_for
from mlu_sim.execution.products.sums import Contraction, host_type
from mlu_sim.execution.tables.calls import WORKSPACE, Strided, values_at
from mlu_sim.execution.tables.chains import Chains, Links
from mlu_sim.execution.tables.forwarding import Forwarding
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.isa import Product
from mlu_sim.isa.index import greatest
from mlu_sim.isa.operands import Tile, dense_strides


class Rows(NamedTuple):
    """The rows of x that each chain sums."""

    memory: int
    starts: Array  # by chain
    extents: Array  # by chain, then by axis
    strides: Sequence[int]


class Terms(NamedTuple):
    """What a sum reads, from the start of its row of x and of its panel of w."""

    x: Array
    w: Array
    taps: Array  # numbered from 0. The terms of one differ only in their channel.


class JoinedSums(NamedTuple):
    rows: Rows
    terms: Terms
    filters: Packing  # its layout has an offset for each chain
    copy: Copy | None  # to be made first
    excess: Excess | None


def joined_sums(
    chains: Chains[Product], forwarding: Forwarding, memories: Memories
) -> JoinedSums | None:
    """If each chain has one constant filter, and they differ only in that and in their rows."""
    sum_type = chains.last.work.sum_type
    if sum_type == INT64:  # the host has such sums exact only up to a certain length
        return None
    filters = [_filter(own, forwarding, memories) for own in chains.links]
    columns = len(chains.last.work.out.shape) - 1
    is_batched = any(greatest(extent) > 1 for w in filters for extent in w.values.shape[:columns])
    if is_batched or not all(is_packed_ahead(w, memories) for w in filters):
        return None
    as_bytes = multiplies_as_bytes(filters)
    values = [w.values for w in filters]
    dtype = INT8 if as_bytes else host_type(sum_type, values, in_pairs=[BFLOAT16, *FLOAT8S])
    stage = stage_for(chains, UINT8 if as_bytes else dtype, forwarding, memories)
    if stage is None:
        return None
    xs = [_lines(own).x(tile) for own, tile in zip(chains.links, stage.tiles, strict=True)]
    pieces = _pieces(chains, filters, _narrowest(filters, dtype))
    rows = _rows(chains, xs)
    terms = _terms(chains, xs, pieces)
    if rows is None or terms is None:
        return None
    packed = pieces[0].packing.at(*packed_in_pieces(pieces, memories))
    return JoinedSums(rows, terms, packed, stage.copy, excess_of(stage.zero, packed, memories))


def _narrowest(filters: Sequence[Factor], multiplied_in: DType) -> DType:
    """The type of the packed copy. bfloat16 holds every float8."""
    stored = {BFLOAT16 if w.values.dtype in FLOAT8S else w.values.dtype for w in filters}
    if stored == {BFLOAT16} and terms_in_a_lane(BFLOAT16) == 1:
        return BFLOAT16
    return FLOAT16 if stored == {FLOAT16} and processor().converts_float16 else multiplied_in


def _lines(links: Links[Product]) -> Contraction:
    scope, work = links.site.scope, links.work
    return Contraction(work, scope.values(work.out.shape), scope.values(work.w.shape))


def _filter(links: Links[Product], forwarding: Forwarding, memories: Memories) -> Factor:
    def read(tile: Tile) -> Strided:
        return _lines(links).w(memories.find(forwarding.source(links.site, tile), links.site.scope))

    zero = links.work.w_zero
    return Factor(read(links.work.w), read(zero) if isinstance(zero, Tile) else zero)


def _pieces(chains: Chains[Product], filters: Sequence[Factor], dtype: DType) -> list[Piece]:
    """A panel holds the tiles of a chain one after another."""
    columns = len(chains.last.work.out.shape) - 1
    packings = [in_panels(w.values, columns, dtype, panel_width(dtype)) for w in filters]
    sizes = chains.gather(packing.panel_bytes for packing in packings)[0]
    starts = np.cumsum(sizes) - sizes
    panel_bytes = int(sizes.sum())
    pieces = []
    for links, w, alone in zip(chains.links, filters, packings, strict=True):
        size = alone.size // alone.panel_bytes * panel_bytes
        packing = replace(alone, size=size, panel_bytes=panel_bytes)
        pieces.append(Piece(w, packing.at(WORKSPACE, starts[links.places]), links.instances))
    return pieces


def _rows(chains: Chains[Product], xs: Sequence[Strided]) -> Rows | None:
    """If all of a chain's products lay out their rows alike."""
    site, work, _, instances = chains.last
    shape = site.scope.values(work.out.shape[:-1])
    is_long = [greatest(extent) > 1 for extent in shape]
    layouts = {tuple(x.step(axis) * long for axis, long in enumerate(is_long)) for x in xs}
    if len(layouts) > 1:
        return None
    extents = np.hstack([np.broadcast_to(values_at(n, instances), instances.shape) for n in shape])
    starts = chains.gather(x.offset for x in xs)[:, 0]
    return Rows(xs[0].memory, starts, extents, layouts.pop())


def _terms(chains: Chains[Product], xs: Sequence[Strided], pieces: Sequence[Piece]) -> Terms | None:
    """If they are the same for all chains."""
    starts = chains.gather(x.offset for x in xs)
    starts = starts - starts[:, :1]
    summed = slice(pieces[0].packing.lanes_axis + 1, None)
    shapes = [piece.packing.layout.shape[summed] for piece in pieces]
    extents = np.dstack([chains.gather(along_one) for along_one in zip(*shapes, strict=True)])
    if (starts != starts[0]).any() or (extents != extents[0]).any():
        return None
    along = functools.cache(offsets_along)
    tap_counts = extents[0, :, :-1].prod(1)
    first_taps = np.cumsum(tap_counts) - tap_counts
    by_place = {}
    for links, x, piece in zip(chains.links, xs, pieces, strict=True):
        w = piece.packing.layout
        *taps, channel = x.strides[summed]
        x_strides = (*taps, channel * terms_in_a_lane(w.dtype))
        for place, w_start in zip(links.places.tolist(), w.offset.tolist(), strict=True):
            shape = tuple(extents[0, place].tolist())
            by_place[place] = Terms(
                starts[0, place] + along(shape, x_strides),
                w_start + along(shape, w.strides[summed]),
                first_taps[place] + along(shape, (*dense_strides(shape[:-1]), 0)),
            )
    in_order = [by_place[place] for place in sorted(by_place)]
    return Terms(*map(np.concatenate, zip(*in_order, strict=True)))
