"""Packs 2:4 weights: the two that are kept of each four along the last axis, and their places."""

from dataclasses import replace

import numpy as np

from mlu_bridges.graph.constants import Constant, Narrow, combined
from mlu_bridges.weights.packing import (
    Packed,
    blocked_along_the_sum,
    bytes_of,
    in_blocks,
    whole_blocks,
)
from mlu_bridges.weights.pieces import by_rows
from mlu_bridges.weights.rounding import kept_places
from mlu_sim.dtypes import FLOAT32, INT2, INT4, UINT2, UINT4, UINT8, Array
from mlu_sim.formats import SPARSE_GROUP, SPARSE_KEPT, TERMS_IN_A_BYTE_OF_PLACES
from mlu_sim.formula import Formula, Term, apply
from mlu_sim.isa.index import ceil_div

_AS_NIBBLES = {INT2: INT4, UINT2: UINT4}  # the two that are kept then fill a byte
# By the two groups in a byte of places, and the four places of a group.
_FIRST_MASKS = np.array([[0x03], [0x30]], UINT8)
_FIRST_PLACES = np.arange(SPARSE_GROUP, dtype=UINT8) * np.array([[1], [16]], UINT8)


def packed_sparse(w: Constant, narrow: Narrow, is_skipped: bool) -> Packed | None:
    """`narrow` is how w is stored. Unless the array skips the zeros, widening puts them back."""
    narrow = blocked_along_the_sum(narrow)
    has_blocks = narrow.block_axis is not None
    block = narrow.block if has_blocks else TERMS_IN_A_BYTE_OF_PLACES
    varies_by_term = not has_blocks and any(own.shape[-1] > 1 for own in narrow.parameters.values())
    if varies_by_term or block % TERMS_IN_A_BYTE_OF_PLACES:
        return None
    *outer, length = w.shape
    blocks = ceil_div(length, block)
    groups = blocks * block // SPARSE_GROUP

    places = w.derived(
        ("places", block),
        UINT8,
        (*outer, groups, SPARSE_KEPT),
        by_rows(lambda values: kept_places(whole_blocks(values.astype(FLOAT32) != 0, block))),
    )

    def kept(ranks: range) -> Packed:
        """The first of each two, the second, or both."""
        dtype = _AS_NIBBLES.get(narrow.codes.dtype, narrow.codes.dtype)

        @by_rows
        def pick(codes: Array, places: Array) -> Array:
            rows = codes.shape[:-1]
            fours = whole_blocks(codes.astype(dtype), block).reshape(*rows, groups, SPARSE_GROUP)
            return np.take_along_axis(fours, places[..., ranks], -1).reshape(*rows, -1)

        shape = (*outer, groups * len(ranks))
        codes = combined(("kept", ranks), dtype, shape, pick, narrow.codes, places)
        share = block * len(ranks) // SPARSE_GROUP
        return in_blocks(replace(narrow, codes=codes, in_bytes=None), share)

    shape = (*outer, blocks, block // TERMS_IN_A_BYTE_OF_PLACES)
    in_bytes = places.derived(
        ("in bytes", block), UINT8, (*shape, 1), lambda own: bytes_of(own.reshape(*shape, -1), 2)
    )
    if is_skipped:
        return kept(range(SPARSE_KEPT))._replace(block=block, places=in_bytes)
    return _spread(kept(range(1)), kept(range(1, 2)), in_bytes, block)


def _spread(first: Packed, second: Packed, places: Constant, block: int) -> Packed:
    """With a further axis, for the four places of a group."""
    widen = first.widen
    assert widen

    def spread(one: Term, other: Term, byte: Term, mask: Term, here: Term, *rest: Term) -> Term:
        is_first, is_second = (byte & mask).equals(here), (byte & mask * 4).equals(here * 4)
        value = widen(apply("select", is_first, one, other), *rest)
        return apply("select", is_first | is_second, value, 0.0)

    stored = [first.parts[0], second.parts[0], places]
    tables = (
        own.reshape(*[1] * (len(places.shape) - 1), 2, -1) for own in (_FIRST_MASKS, _FIRST_PLACES)
    )
    parts = [
        *(own.reshaped((*own.shape, 1)) for own in stored),
        *map(Constant.of, tables),
        *(own.reshaped((*own.shape, 1)) for own in first.parts[1:]),
    ]
    return Packed(parts, Formula.of(spread, len(parts)), block, depth_axes=4)
