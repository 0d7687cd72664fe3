"""Rotary position embeddings, as ONNX and onnxruntime have them."""

import numpy as np

from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, attribute, bridge, valid
from mlu_sim.dtypes import FLOAT32
from mlu_sim.formula import Term, apply

_SIGNS = np.array([[0, -1], [1, 0]], FLOAT32)  # of the sine; the cosine stands on the diagonal


def rotated(
    graph: Builder, x: Node, positions: Node, cos: Node, sin: Node, interleaved: bool
) -> Node:
    """`positions` broadcasts to all but the last axis of x, of which the tables may turn a part."""
    cos, sin = (graph.gather(table, positions, 0) for table in (cos, sin))
    return _turned(graph, x, cos, sin, interleaved)


def _turned(graph: Builder, x: Node, cos: Node, sin: Node, interleaved: bool) -> Node:
    """The cosines and sines broadcast to x, but for their last axis, which counts the pairs."""
    *outer, width = x.shape
    half = cos.shape[-1]
    valid(2 * half <= width, f"The tables turn {2 * half} elements, and a head has {width}.")
    turned = graph.slice(x, {len(outer): range(2 * half)})

    # Each pair meets a matrix of 2 x 2, whose rows give its two results.
    def in_pairs(node: Node, rows: int, columns: int) -> Node:
        sides = (half, rows, columns) if interleaved else (rows, columns, half)
        return graph.reshape(node, (*node.shape[:-1], *sides))

    def entry(cos: Term, sin: Term, sign: Term) -> Term:
        return apply("select", sign.equals(0), cos, sin * sign)

    signs = graph.const(_SIGNS if interleaved else _SIGNS[..., None])
    matrices = graph.map(entry, in_pairs(cos, 1, 1), in_pairs(sin, 1, 1), signs)
    terms = graph.map(Term.__mul__, in_pairs(turned, 1, 2), matrices, dtype=FLOAT32)
    sums = graph.reduce("add", terms, [len(outer) + 1 + bool(interleaved)])
    turned = graph.reshape(graph.cast(sums, x.dtype), turned.shape)
    return graph.concat([turned, graph.slice(x, {len(outer): range(2 * half, width)})], len(outer))


@bridge("RotaryEmbedding")
def onnx_rotary_embedding(graph: Builder, op: Op) -> Node:
    x, heads = op[0], op.get("num_heads", 0)
    if x.rank == 3:
        valid(heads and x.shape[2] % heads == 0, f"It does not form {heads} heads.")
        x = graph.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    half = (op.get("rotary_embedding_dim") or x.shape[3]) // 2
    valid(op[1].shape[-1] == half, f"Its tables do not have {half} angles for a token.")

    def for_all_heads(table: Node) -> Node:
        by_token = graph.gather(table, op[3], 0) if op.optional(3) else table
        items, tokens, _ = by_token.shape
        shape = (items, tokens, 1, half) if op[0].rank == 3 else (items, 1, tokens, half)
        return graph.reshape(by_token, shape)

    out = _turned(graph, x, for_all_heads(op[1]), for_all_heads(op[2]), op.get("interleaved"))
    return graph.reshape(out, op[0].shape)


def _in_rows(graph: Builder, table: Node, width: int) -> Node:
    """onnxruntime reads a table as rows of the width that it turns, whatever its shape."""
    valid(table.rank == 2 and width <= table.shape[1], f"A table has no rows of {width} angles.")
    if width in (0, table.shape[1]):
        return table
    rows = table.shape[0]
    start = graph.slice(graph.reshape(table, (table.size,)), {0: range(rows * width)})
    return graph.reshape(start, (rows, width))


@bridge(
    "com.microsoft.RotaryEmbedding",
    needs=[attribute("is_packed_batching", "The batch must not be packed.", lambda on: not on)],
)
def rotary_embedding(graph: Builder, op: Op) -> Node:
    x, positions = op[0], op[1]
    cos, sin = (_in_rows(graph, op[i], op.get("rotary_embedding_dim", 0) // 2) for i in (2, 3))
    op.ignore("scale", "num_heads")  # onnxruntime applies no scale, and four axes show the heads
    token_axis = x.rank - 2
    if x.rank == 3:
        heads = op.get("num_heads") or x.shape[2] // (2 * op[2].shape[1])
        x = graph.reshape(x, (*x.shape[:2], heads, x.shape[2] // max(heads, 1)))
    if positions.size == 1:  # the first one
        positions = graph.map(
            Term.__add__, graph.iota(x.shape[:3], token_axis), graph.reshape(positions, ())
        )
    else:
        items, tokens = positions.shape
        positions = graph.reshape(
            positions, (items, tokens, 1) if token_axis == 1 else (items, 1, tokens)
        )
    return graph.reshape(rotated(graph, x, positions, cos, sin, op.get("interleaved")), op[0].shape)
