"""onnxruntime's mixtures of experts, in floats and with integer weights."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlu_bridges.builder import Builder
from mlu_bridges.converters.activation import sigmoid, tanh_gelu
from mlu_bridges.converters.experts import routing
from mlu_bridges.converters.low_bit import Blocks, in_blocks, unpacked
from mlu_bridges.converters.norm import softmax_along
from mlu_bridges.converters.top_k import ranked_positions
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, attribute, bridge, constant, constraint, valid
from mlu_sim.dtypes import FLOAT32
from mlu_sim.formula import Term

_ACTIVATIONS: dict[str, Callable[[Term], Term]] = {
    "relu": lambda x: x.max(0.0),
    "gelu": tanh_gelu,
    "silu": lambda x: x * sigmoid(x),
    "identity": lambda x: x,
}


class _Matrix(NamedTuple):
    w: Node  # [expert, outputs, inputs]
    bias: Node | None


@constraint(
    "It must have one of the activations that onnxruntime has on a CPU, and no sparse mixer."
)
def _plain(op: Op) -> str | None:
    kind = op.get("activation_type", "relu")
    if kind not in _ACTIVATIONS and (kind, op.get("swiglu_fusion")) not in (
        ("swiglu", 1),
        ("swiglu", 2),
    ):
        return f"it has {kind}"
    return "it has the mixer" if op.get("use_sparse_mixer") else None


@bridge("com.microsoft.MoE", needs=[_plain, constant("The weights", 2, 4)])
def moe(graph: Builder, op: Op) -> Node:
    return _mixture(graph, op, [_Matrix(op[n], op.optional(n + 1)) for n in (2, 4)], None)


@bridge(
    "com.microsoft.QMoE",
    needs=[
        _plain,
        constant("The weights", 2, 3, 5, 6, 11, 12),
        attribute(
            "expert_weight_bits", "The codes must have 2, 4 or 8 bits.", (2, 4, 8).__contains__
        ),
    ],
)
def quantized_moe(graph: Builder, op: Op) -> Node:
    bits = op.get("expert_weight_bits", 4)
    op.ignore("accuracy_level")  # it allows less accuracy, and demands none

    def matrix(first: int, zero: Node | None) -> _Matrix:
        codes, scale = op[first], op[first + 1]
        valid(codes.rank == 3, "The weights have three axes.")
        shape = (*codes.shape[:2], codes.shape[2] * 8 // bits)
        block = op.get("block_size", 0) if scale.rank == 3 else 0
        op.ignore("block_size")
        if zero and not block:  # those of an expert's channels are packed together
            zero = graph.const(unpacked(zero, bits, shape[:2]))
        narrow = in_blocks(codes, scale, zero, shape, Blocks(bits, block or shape[2], axis=2))
        return _Matrix(graph.const(narrow.widened(op[0].dtype)), op.optional(first + 2))

    matrices = matrix(2, op.optional(11)), matrix(5, op.optional(12))
    return _mixture(graph, op, matrices, op.optional(14))


def _mixture(graph: Builder, op: Op, matrices: Sequence[_Matrix], given: Node | None) -> Node:
    """The weights of the experts' results are the `given` ones, or else the router's softmax."""
    x, logits, k = op[0], op[1], op.get("k", 1)
    first, second = matrices
    tokens, experts = math.prod(x.shape[:-1]), first.w.shape[0]
    fits = logits.shape == (tokens, experts) and 1 <= k <= experts
    valid(fits, f"Its router does not give {k} of {experts} experts for {tokens} tokens.")
    if not x.size:
        return x
    picks = ranked_positions(graph, logits, 1, k, largest=True)
    weights = graph.gather_along(given or softmax_along(graph, logits, [1], FLOAT32), picks, 1)
    if op.get("normalize_routing_weights"):
        weights = graph.map(
            Term.__truediv__, weights, graph.reduce("add", weights, [1]), dtype=FLOAT32
        )
    ids, owners, places = routing.routed(graph, picks, experts)
    rows = routing.picked(graph, graph.reshape(x, (tokens, x.shape[-1])), owners)

    def product(rows: Node, w: Node, bias: Node | None) -> Node:
        return routing.product(graph, rows, w, ids, k, bias)

    if op.get("activation_type") == "swiglu":
        hidden = graph.map(
            _swiglu(op),
            *(product(rows, *half) for half in _halves(graph, op, first)),
            dtype=x.dtype,
        )
    else:
        activation = _ACTIVATIONS[op.get("activation_type", "relu")]
        hidden = graph.map(activation, product(rows, *first), dtype=x.dtype)
    results = graph.cast(product(hidden, *second), x.dtype)
    return graph.reshape(
        graph.cast(routing.mixed(graph, results, places, weights), x.dtype), x.shape
    )


def _halves(graph: Builder, op: Op, both: _Matrix) -> list[_Matrix]:
    """The gate's, and the other's."""
    rows = range(both.w.shape[1])
    half = len(rows) // 2
    parts = (rows[::2], rows[1::2]) if op.get("swiglu_fusion") == 1 else (rows[:half], rows[half:])
    w, bias = both
    return [
        _Matrix(graph.slice(w, {1: own}), bias and graph.slice(bias, {1: own})) for own in parts
    ]


def _swiglu(op: Op) -> Callable[[Term, Term], Term]:
    alpha: float = op.get("activation_alpha", 1.0)
    beta: float = op.get("activation_beta", 0.0)
    limit: float = op.get("swiglu_limit", math.inf)

    def swiglu(gate: Term, other: Term) -> Term:
        gate = gate.min(limit)
        return gate * sigmoid(gate * alpha) * (other.min(limit).max(-limit) + beta)

    return swiglu
