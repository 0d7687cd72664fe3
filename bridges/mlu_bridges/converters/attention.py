"""onnxruntime's attention operators, and the cache's. A later pass fuses what they become."""

import math
from itertools import pairwise

import numpy as np

from mlu_bridges import products
from mlu_bridges.builder import Builder
from mlu_bridges.converters.norm import softmax_along
from mlu_bridges.converters.rotary import rotated
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, attribute, axis_of, bridge, constant, constraint, valid
from mlu_sim.dtypes import BOOL, FLOAT32, INT32
from mlu_sim.formula import Term, apply

_LOWEST = float(np.finfo(FLOAT32).min)


def _in_heads(graph: Builder, x: Node, heads: int) -> Node:
    """[batch, head, token, width], which it may be already."""
    if x.rank == 4:
        return x
    valid(x.rank == 3 and heads and x.shape[2] % heads == 0, f"It does not form {heads} heads.")
    split = graph.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    return graph.transpose(split, (0, 2, 1, 3))


def _by_shared_head(graph: Builder, x: Node, shared: int) -> Node:
    return graph.reshape(x, (x.shape[0], shared, x.shape[1] // shared, *x.shape[2:]))


def _scores(graph: Builder, op: Op, q: Node, k: Node) -> Node:
    """[batch, head, query, key]."""
    shared = k.shape[1]
    valid(q.shape[1] % shared == 0, f"{q.shape[1]} heads cannot share {shared} heads of keys.")
    sums = products.real_matmul(graph, *(_by_shared_head(graph, own, shared) for own in (q, k)))
    scale = op.get("scale") or q.shape[3] ** -0.5
    return graph.reshape(graph.map(lambda s: s * scale, sums), (*q.shape[:3], k.shape[2]))


def _mixed(graph: Builder, scores: Node, v: Node) -> Node:
    """[batch, query, all heads side by side]."""
    batch, heads, queries, _ = scores.shape
    weights = softmax_along(graph, scores, [3], v.dtype)
    columns = graph.transpose(v, (0, 1, 3, 2))
    sums = products.real_matmul(
        graph, *(_by_shared_head(graph, own, v.shape[1]) for own in (weights, columns))
    )
    out = graph.reshape(graph.cast(sums, v.dtype), (batch, heads, queries, v.shape[3]))
    return graph.reshape(graph.transpose(out, (0, 2, 1, 3)), (batch, queries, heads * v.shape[3]))


def _written(graph: Builder, cache: Node, new: Node, places: Node, axis: int) -> Node:
    """The cache with `new` in it. `places` says where in `new` each position is, if it is there."""
    length, count = cache.shape[axis], new.shape[axis]
    both = graph.concat([cache, new], axis)
    rows = graph.reshape(both, (int(np.prod(both.shape[: axis + 1])), *both.shape[axis + 1 :]))
    firsts = np.arange(0, rows.shape[0], length + count, dtype=INT32).reshape(
        *cache.shape[:axis], 1
    )

    def row(place: Term, own: Term, first: Term) -> Term:
        return first + apply("select", (place >= 0) & (place < count), place + length, own)

    own = graph.iota((*firsts.shape[:-1], length), axis)
    return graph.gather(rows, graph.map(row, places, own, graph.const(firsts), dtype=INT32), 0)


def _by_item(graph: Builder, x: Node, rank: int) -> Node:
    return graph.reshape(x, (x.size, *[1] * (rank - 1)))


@bridge("TensorScatter")
def tensor_scatter(graph: Builder, op: Op) -> Node:
    cache, new = op[0], op[1]
    axis = axis_of(op.get("axis", -2), cache.rank)
    length = cache.shape[axis]
    starts = _by_item(graph, op.optional(2) or graph.const(np.zeros(1, INT32)), axis + 1)

    def place(at: Term, start: Term) -> Term:
        if op.get("mode") != "circular":
            return at - start
        return apply("rem", at - apply("rem", start, length) + length, length)

    places = graph.map(place, graph.iota(cache.shape[: axis + 1], axis), starts, dtype=INT32)
    return _written(graph, cache, new, places, axis)


@constraint("It must have no bias, sinks, norms, quantized cache or output of its scores.")
def _plain_grouped(op: Op) -> str | None:
    settings = ("qk_output", "smooth_softmax", "kv_cache_bit_width", "sliding_window_cache")
    found = [f"input {position}" for position in range(10, 16) if op.optional(position)]
    found += [name for name in settings if op.get(name, 0) > 0]
    found += [name for name in ("k_quant_type", "v_quant_type") if op.get(name, "NONE") != "NONE"]
    op.ignore("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
    return f"it has {found[0]}" if found else None


def _grouped_operands(graph: Builder, op: Op) -> list[Node]:
    heads, shared = op.get("num_heads", 0), op.get("kv_num_heads", 0)
    if op.optional(1):
        return [_in_heads(graph, op[i], count) for i, count in enumerate((heads, shared, shared))]
    together = _in_heads(graph, op[0], heads + 2 * shared)
    edges = (0, heads), (heads, heads + shared), (heads + shared, heads + 2 * shared)
    return [graph.slice(together, {1: range(*own)}) for own in edges]


def _given_positions(graph: Builder, given: Node, q: Node, is_prompt: bool) -> Node:
    """[item, 1, token]. For a prompt, onnxruntime reads the very first, and counts on from it."""
    if not is_prompt:
        return graph.reshape(given, (given.shape[0], 1, given.size // given.shape[0]))
    first = graph.slice(graph.reshape(given, (given.size,)), {0: range(1)})
    return graph.map(Term.__add__, first, graph.iota(q.shape[:3], 2))


@bridge(
    "com.microsoft.GroupQueryAttention",
    needs=[
        _plain_grouped,
        constant("The total length", 6),
        attribute("causal", "It must be causal.", bool),
    ],
)
def group_query_attention(graph: Builder, op: Op) -> list[Node]:
    q, k, v = _grouped_operands(graph, op)
    count = q.shape[2]
    total = int(op.constant(6).item())
    adds_keys = bool(k.size)  # a layer that shares another's cache adds none
    is_prompt = count == total
    starts_cache = is_prompt and adds_keys
    valid(starts_cache or (op.optional(3) and op[3].size), "It has a past, but no cache.")
    # Each item has its own length, within a cache that may be longer than any.
    lasts = _by_item(graph, op[5], 3)
    pasts = graph.map(lambda last: last + (1 - count), lasts)
    pasts = graph.const(np.zeros((1, 1, 1), INT32)) if is_prompt else pasts
    positions = graph.map(Term.__add__, graph.iota(q.shape[:3], 2), pasts)
    if op.get("do_rotary"):
        at = _given_positions(graph, op[9], q, is_prompt) if op.optional(9) else positions
        interleaved = op.get("rotary_interleaved")
        q, k = (rotated(graph, x, at, op[7], op[8], interleaved) if x.size else x for x in (q, k))
    op.ignore(4, 7, 8, 9, "rotary_interleaved")
    length = max(total, op[3].shape[2] if op.optional(3) else 0)
    keys = graph.iota((1, 1, length), 2)

    def present(past: Node | None, new: Node) -> Node:
        if starts_cache or past is None:
            return graph.pad(new, [0] * 4, [0, 0, length - count, 0])
        cache = graph.pad(past, [0] * 4, [0, 0, length - past.shape[2], 0])
        if adds_keys:
            cache = _written(graph, cache, new, graph.map(Term.__sub__, keys, pasts), 2)
        places = (graph.reshape(own, (*own.shape, 1)) for own in (keys, lasts))
        return graph.map(lambda x, key, last: apply("select", key <= last, x, 0.0), cache, *places)

    k, v = present(op.optional(3), k), present(op.optional(4), v)
    scores = _scores(graph, op, q, k)
    if cap := op.get("softcap"):
        scores = graph.map(lambda s: apply("tanh", s / cap) * cap, scores)
    window = op.get("local_window_size", -1)

    def visible(key: Term, query: Term) -> Term:
        return (key <= query) & (key > query - window) if window >= 0 else key <= query

    if is_prompt:  # an item may be shorter than the prompt, and padded at its end
        is_real = graph.map(Term.__le__, keys, lasts, dtype=BOOL)
        is_real = graph.reshape(is_real, (lasts.size, 1, 1, length))
        scores = graph.map(lambda s, real: apply("select", real, s, -np.inf), scores, is_real)
    if is_prompt and window < 0:
        seen = graph.const(np.tri(count, length, dtype=bool))
        scores = graph.map(lambda s, seen: apply("select", seen, s, -np.inf), scores, seen)
    else:
        places = (
            graph.reshape(keys, (1, 1, 1, length)),
            graph.reshape(positions, (*positions.shape, 1)),
        )
        scores = graph.map(
            lambda s, *at: apply("select", visible(*at), s, -np.inf), scores, *places
        )
    return [_mixed(graph, scores, v), k, v]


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
    q, k, v = (_in_heads(graph, x, op.get("num_heads", 0)) for x in operands)
    past = op[6].shape[2] if op.optional(6) else 0
    if past:
        k, v = graph.concat([op[6], k], 2), graph.concat([op[7], v], 2)
    scores = _scores(graph, op, q, k)
    scores = _masked(graph, op, scores, op.optional(4), op.optional(5), past)
    return [_mixed(graph, scores, v), k, v]


def _masked(
    graph: Builder, op: Op, scores: Node, mask: Node | None, added: Node | None, past: int
) -> Node:
    """The mask is by item and key, and perhaps by query too."""
    queries, keys = scores.shape[2:]
    if added:
        scores = graph.map(Term.__add__, scores, added)
    filler = op.get("mask_filter_value", -10000.0)
    if mask:
        mask = graph.reshape(mask, (mask.shape[0], 1, math.prod(mask.shape[1:-1]), keys))
        scores = graph.map(lambda s, kept: s + apply("select", kept > 0, 0.0, filler), scores, mask)
    if op.get("unidirectional") and queries > 1:
        seen = graph.const(np.tri(queries, keys, past, dtype=bool))
        scores = graph.map(lambda s, seen: apply("select", seen, s, _LOWEST), scores, seen)
    return scores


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
    q, k, v = (_in_heads(graph, part, op.get("num_heads", 0)) for part in parts)
    if cache := op.optional(4):
        olds = (
            graph.reshape(graph.slice(cache, {0: range(i, i + 1)}), cache.shape[1:]) for i in (0, 1)
        )
        k, v = (graph.concat(pair, 2) for pair in zip(olds, (k, v), strict=True))
    mask = op.optional(3)
    if mask and mask.rank == 1:
        keys = graph.iota((1, k.shape[2]), 1)
        mask = graph.map(Term.__lt__, keys, _by_item(graph, mask, 2), dtype=BOOL)
    scores = _masked(
        graph, op, _scores(graph, op, q, k), mask, op.optional(5), k.shape[2] - q.shape[2]
    )
    if op.outputs < 2:
        return [_mixed(graph, scores, v)]
    present = graph.concat([graph.reshape(own, (1, *own.shape)) for own in (k, v)], 0)
    return [_mixed(graph, scores, v), present]
