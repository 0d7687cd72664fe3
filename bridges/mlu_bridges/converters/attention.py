"""onnxruntime's operators for attention with a mask."""

import math
from itertools import pairwise

import numpy as np

from mlu_bridges import products
from mlu_bridges.builder import Builder
from mlu_bridges.converters.attending import Scores, attend, by_item, in_heads
from mlu_bridges.graph import Node
from mlu_bridges.graph.bands import Band
from mlu_bridges.registry import Op, bridge, constraint
from mlu_sim.dtypes import BOOL, FLOAT32
from mlu_sim.formula import Term, apply

_LOWEST = float(np.finfo(FLOAT32).min)


@constraint("It must have a key and a value, a padding mask of two axes, and no shared cache.")
def _plain_multi_head(op: Op) -> str | None:
    mask = op.optional(4)
    if not (op.optional(1) and op.optional(2)) or (op.optional(3) and op[1].rank == 4):
        return "its operands are packed"
    if mask and mask.rank != 2:
        return f"the mask has the shape {list(mask.shape)}"
    return (
        "it has a shared cache, or gives its scores" if op.optional(8) or op.outputs > 3 else None
    )


@bridge("com.microsoft.MultiHeadAttention", needs=[_plain_multi_head])
def multi_head_attention(graph: Builder, op: Op) -> list[Node]:
    operands = [op[0], op[1], op[2]]
    if bias := op.optional(3):
        edges = np.cumsum([0, *(x.shape[2] for x in operands)]).tolist()
        parts = (graph.slice(bias, {0: range(*edges[i : i + 2])}) for i in range(3))
        operands = [graph.map(Term.__add__, *pair) for pair in zip(operands, parts, strict=True)]
    q, k, v = (in_heads(graph, x, op.get("num_heads", 0)) for x in operands)
    past = op[6].shape[2] if op.optional(6) else 0
    if past:
        k, v = graph.concat([op[6], k], 2), graph.concat([op[7], v], 2)
    return [attend(graph, q, k, v, _scores(graph, op, q, k, op.optional(4), past)), k, v]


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
    mask = op.optional(3)
    if mask and mask.rank == 1:
        keys = graph.iota((1, k.shape[2]), 1)
        mask = graph.map(Term.__lt__, keys, by_item(graph, mask, 2), dtype=BOOL)
    mixed = attend(graph, q, k, v, _scores(graph, op, q, k, mask, k.shape[2] - q.shape[2]))
    if op.outputs < 2:
        return [mixed]
    return [mixed, graph.concat([graph.reshape(own, (1, *own.shape)) for own in (k, v)], 0)]
