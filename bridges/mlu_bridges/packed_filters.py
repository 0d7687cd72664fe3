"""Decides how a product's weights lie in DRAM, where that is not as the array multiplies them."""

from dataclasses import replace

from mlu_bridges.builder import Builder
from mlu_bridges.factors import Factor
from mlu_bridges.graph import Node, channels_last
from mlu_bridges.graph.constants import Constant, Narrow
from mlu_bridges.weights.packing import SUB_BYTE, Packed, as_it_lies, packed
from mlu_bridges.weights.rounding import is_two_of_four
from mlu_bridges.weights.sparse import packed_sparse
from mlu_sim.dtypes import E2M1, E4M3, INT8, bits_of
from mlu_sim.formats import SPARSE_GROUP


def recognized(graph: Builder, w: Factor, axis: int) -> Factor:
    """Finding out whether it is 2:4 takes the weights, so that is only for an array that gains."""
    weights = w.node.constant
    could_gain = graph.chip.matrix.sparse_speedup and w.node.size and w.zero == 0
    could_gain = could_gain and graph.precision.has_weights
    if w.is_sparse or not (could_gain and weights and weights.shape[axis] >= SPARSE_GROUP):
        return w
    return replace(w, is_sparse=is_two_of_four(weights, axis))


def packed_matrix(graph: Builder, x: Factor, w: Factor) -> Packed | None:
    return _packed(graph, x, w.node.constant, w.is_sparse) if w.node.constant else None


def packed_by_channel(graph: Builder, x: Factor, w: Factor) -> Packed | None:
    """As [filter, *taps, channel]. Channels are not padded, so they must fill their blocks."""
    weights = w.node.constant
    if not (weights and (w.is_sparse or weights.narrow)):
        return None
    channels = weights.shape[1]
    turned = weights.transposed(channels_last(len(weights.shape)))
    narrow = turned.narrow
    if narrow and narrow.codes.dtype in SUB_BYTE and channels * bits_of(narrow.codes.dtype) % 8:
        dtype = E4M3 if narrow.codes.dtype == E2M1 else INT8
        codes = narrow.codes.derived(dtype, dtype, turned.shape, lambda own: own.astype(dtype))
        turned = replace(narrow, codes=codes).widened(turned.dtype)
    stored = _packed(graph, x, turned, w.is_sparse)
    return stored if stored and channels % (stored.block or 1) == 0 else None


def _packed(graph: Builder, x: Factor, weights: Constant, is_sparse: bool) -> Packed | None:
    if not weights.size or isinstance(x.zero, Node):
        return None
    narrow = weights.narrow
    if narrow and bits_of(narrow.codes.dtype) >= bits_of(weights.dtype):
        narrow = None
    is_skipped = bool(graph.chip.matrix.sparse_speedup)
    if is_sparse and not is_skipped:
        graph.note(f"{graph.chip.name} has no mode for 2:4 weights, so it multiplies their zeros.")
    if x.by_block:  # such codes cannot be widened, so their zeros are stored unless it skips them
        assert narrow
        stored = (
            packed_sparse(weights, narrow, True) if is_sparse and is_skipped else packed(narrow)
        )
        return stored and as_it_lies(stored, narrow)
    if not is_sparse:
        return packed(narrow) if narrow else None
    if narrow and (stored := packed_sparse(weights, narrow, is_skipped)):
        return stored
    stored = packed_sparse(weights, Narrow(weights), is_skipped)
    return as_it_lies(stored, Narrow(weights)) if stored and is_skipped else stored
