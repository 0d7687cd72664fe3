"""The operators that write into a cache at places that data decides."""

from dataclasses import replace

import numpy as np

from mlu_bridges.builder import Builder
from mlu_bridges.converters.attending import Scores, attend, by_item, in_heads
from mlu_bridges.converters.rotary import rotated
from mlu_bridges.graph import Node
from mlu_bridges.graph.bands import Band
from mlu_bridges.registry import Op, attribute, axis_of, bridge, constant, constraint, valid
from mlu_sim.dtypes import BOOL, FLOAT32, INT32
from mlu_sim.formula import Term, apply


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


@bridge("TensorScatter")
def tensor_scatter(graph: Builder, op: Op) -> Node:
    cache, new = op[0], op[1]
    axis = axis_of(op.get("axis", -2), cache.rank)
    length = cache.shape[axis]
    starts = by_item(graph, op.optional(2) or graph.const(np.zeros(1, INT32)), axis + 1)

    def place(at: Term, start: Term) -> Term:
        if op.get("mode") != "circular":
            return at - start
        return apply("rem", at - apply("rem", start, length) + length, length)

    places = graph.map(place, graph.iota(cache.shape[: axis + 1], axis), starts, dtype=INT32)
    return _written(graph, cache, new, places, axis)


@constraint("It must have no norms, quantized cache or output of its scores.")
def _plain_grouped(op: Op) -> str | None:
    settings = ("qk_output", "kv_cache_bit_width", "sliding_window_cache")
    found = [f"input {position}" for position in range(12, 16) if op.optional(position)]
    found += [name for name in settings if op.get(name, 0) > 0]
    found += [name for name in ("k_quant_type", "v_quant_type") if op.get(name, "NONE") != "NONE"]
    op.ignore("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
    return f"it has {found[0]}" if found else None


def _grouped_operands(graph: Builder, op: Op) -> list[Node]:
    heads, shared = op.get("num_heads", 0), op.get("kv_num_heads", 0)
    if op.optional(1):
        return [in_heads(graph, op[i], count) for i, count in enumerate((heads, shared, shared))]
    together = in_heads(graph, op[0], heads + 2 * shared)
    edges = (0, heads), (heads, heads + shared), (heads + shared, heads + 2 * shared)
    return [graph.slice(together, {1: range(*own)}) for own in edges]


def _given_positions(graph: Builder, given: Node, q: Node, is_prompt: bool) -> Node:
    """[item, 1, token]. For a prompt, onnxruntime reads the very first, and counts on from it."""
    if not is_prompt:
        return graph.reshape(given, (given.shape[0], 1, given.size // given.shape[0]))
    first = graph.slice(graph.reshape(given, (given.size,)), {0: range(1)})
    return graph.map(Term.__add__, first, graph.iota(q.shape[:3], 2))


def _scores(graph: Builder, op: Op, q: Node, k: Node) -> Scores:
    scores = Scores.of(q, k, op.get("scale")).capped(op.get("softcap"))
    if bias := op.optional(10):
        valid(bias.rank == 4, "The bias has four axes.")
        bias = graph.slice(bias, {3: range(min(bias.shape[3], k.shape[2]))})
        padded = graph.pad(bias, [0] * 4, [0, 0, 0, k.shape[2] - bias.shape[3]])
        scores = scores.then(Term.__add__, padded)
    is_smooth = op.get("smooth_softmax", 0) > 0  # which is a sink of 0
    return replace(
        scores, sinks=op.optional(11) or (graph.const(np.zeros(1, FLOAT32)) if is_smooth else None)
    )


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
    lasts = by_item(graph, op[5], 3)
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
    window = op.get("local_window_size", -1)
    band = Band(ahead=0, behind=window - 1 if window >= 0 else None)
    if is_prompt:  # an item may be shorter than the prompt, and padded at its end
        is_real = graph.map(Term.__le__, keys, lasts, dtype=BOOL)
        is_real = graph.reshape(is_real, (lasts.size, 1, 1, length))
        scores = scores.then(lambda score, real: apply("select", real, score, -np.inf), is_real)
        scores = scores.masked(graph, band).skipping(band)
    else:
        scores = scores.then(
            lambda score, *places: apply("select", band.holds(*places), score, -np.inf),
            graph.reshape(keys, (1, 1, 1, length)),
            graph.reshape(positions, (*positions.shape, 1)),
        )
    return [attend(graph, q, k, v, scores), k, v]
