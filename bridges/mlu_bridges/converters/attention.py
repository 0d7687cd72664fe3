"""onnxruntime's operators for attention with a mask."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from mlu_bridges import products
from mlu_bridges.builder import Builder
from mlu_bridges.converters.attending import Scores, attend, by_item, in_heads
from mlu_bridges.graph import Node
from mlu_bridges.graph.bands import Band
from mlu_bridges.registry import Op, bridge, constraint, valid
from mlu_sim.dtypes import BOOL, FLOAT32
from mlu_sim.formula import Term, apply

_LOWEST = float(np.finfo(FLOAT32).min)


@constraint("It must have no shared cache, and not give its scores.")
def _plain_multi_head(op: Op) -> str | None:
    return "it has a shared cache" if op.optional(8) else "it does" if op.outputs > 3 else None


def _unpacked(graph: Builder, x: Node) -> list[Node]:
    """The parts of [batch, token, head, part, width], each with its heads side by side."""
    if x.rank != 5:
        return [x]
    batch, tokens, heads, count, width = x.shape
    parts = (graph.slice(x, {3: range(part, part + 1)}) for part in range(count))
    return [graph.reshape(part, (batch, tokens, heads * width)) for part in parts]


def _biased(graph: Builder, operands: list[Node], bias: Node | None) -> Iterator[Node]:
    """Keys and values that come in heads are from a cache, and have had their bias."""
    start = 0
    for x in operands:
        if bias and x.rank == 3:
            x = graph.map(Term.__add__, x, graph.slice(bias, {0: range(start, start + x.shape[2])}))
            start += x.shape[2]
        yield x


def _by_key(graph: Builder, mask: Node | None, batch: int, keys: int) -> Node | None:
    """A mask with one axis starts with the length of each item."""
    if mask is None or mask.rank > 1:
        return mask
    valid(mask.size in (batch, 3 * batch + 2), f"A mask of {mask.size} does not fit the batch.")
    lengths = by_item(graph, graph.slice(mask, {0: range(batch)}), 2)
    return graph.map(Term.__lt__, graph.iota((1, keys), 1), lengths, dtype=BOOL)


@bridge("com.microsoft.MultiHeadAttention", needs=[_plain_multi_head])
def multi_head_attention(graph: Builder, op: Op) -> list[Node]:
    given = filter(None, map(op.optional, range(3)))
    operands = [part for x in given for part in _unpacked(graph, x)]
    valid(len(operands) == 3, "Its inputs do not give one query, key and value.")
    biased = _biased(graph, operands, op.optional(3))
    q, k, v = (in_heads(graph, x, op.get("num_heads", 0)) for x in biased)
    past = op[6].shape[2] if op.optional(6) else 0
    if past:
        k, v = graph.concat([op[6], k], 2), graph.concat([op[7], v], 2)
    mask = _by_key(graph, op.optional(4), q.shape[0], k.shape[2])
    return [attend(graph, q, k, v, _scores(graph, op, q, k, mask, past)), k, v]


def _scores(graph: Builder, op: Op, q: Node, k: Node, mask: Node | None, past: int) -> Scores:
    """The mask is by item and key, and perhaps by query too."""
    scores = Scores.of(q, k, op.get("scale"))
    queries, keys = scores.shape[2:]
    if added := op.optional(5):
        scores = scores.then(Term.__add__, added)
    filler = op.get("mask_filter_value", -10000.0)
    if mask:
        mask = graph.reshape(mask, (mask.shape[0], 1, math.prod(mask.shape[1:-1]), keys))
        scores = scores.then(lambda s, kept: s + apply("select", kept > 0, 0.0, filler), mask)
    if not (op.get("unidirectional") and queries > 1):
        return scores
    scores = scores.masked(graph, Band(ahead=past), _LOWEST)
    could_all_be_as_low = added or (mask and filler < _LOWEST / 2)
    return scores if could_all_be_as_low else scores.skipping(Band(ahead=past))


@constraint("It must have no rotation or shared cache, and a mask of lengths or of 2 or 3 axes.")
def _plain_attention(op: Op) -> str | None:
    mask = op.optional(3)
    if mask and mask.rank not in (2, 3) and mask.shape != op[0].shape[:1]:
        return f"the mask has the shape {list(mask.shape)}"
    found = [name for name in ("do_rotary", "past_present_share_buffer") if op.get(name)]
    return f"it has {found[0]}" if found else None


@bridge("com.microsoft.Attention", needs=[_plain_attention])
def attention(graph: Builder, op: Op) -> list[Node]:
    """With its projections. The keys and the values of its cache are one tensor."""
    x, w = op[0], op[1]
    op.ignore("rotary_embedding_dim")  # nothing is rotated
    packed = products.real_matmul(graph, x, graph.transpose(w, (1, 0)))
    packed = graph.map(Term.__add__, packed, op[2]) if op.optional(2) else packed
    edges = np.cumsum([0, *op.get("qkv_hidden_sizes", [w.shape[1] // 3] * 3)]).tolist()
    parts = (graph.slice(graph.cast(packed, x.dtype), {2: range(*own)}) for own in pairwise(edges))
    q, k, v = (in_heads(graph, part, op.get("num_heads", 0)) for part in parts)
    if cache := op.optional(4):
        olds = (
            graph.reshape(graph.slice(cache, {0: range(i, i + 1)}), cache.shape[1:]) for i in (0, 1)
        )
        k, v = (graph.concat(pair, 2) for pair in zip(olds, (k, v), strict=True))
    mask = _by_key(graph, op.optional(3), q.shape[0], k.shape[2])
    mixed = attend(graph, q, k, v, _scores(graph, op, q, k, mask, k.shape[2] - q.shape[2]))
    if op.outputs < 2:
        return [mixed]
    return [mixed, graph.concat([graph.reshape(own, (1, *own.shape)) for own in (k, v)], 0)]
