"""Matrix products. One with a constant second operand is an fc."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mlu_bridges import products
from mlu_bridges.bind import bind, integer_factor
from mlu_bridges.builder import Builder, scalar
from mlu_bridges.graph import Node
from mlu_bridges.registry import (
    Op,
    bridge,
    constraint,
    valid,
)
from mlu_sim.dtypes import FLOAT32, INT32


def _swapped(graph: Builder, x: Node) -> Node:
    return graph.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _as_numpy_does(graph: Builder, a: Node, b: Node, product: Callable[[Node, Node], Node]) -> Node:
    """Call `product` on x[..., M, K] and w[..., N, K]. A 1-D operand adds no axis to the result."""
    valid(a.rank and b.rank, "An operand is a scalar.")
    x = graph.reshape(a, (1, a.size)) if a.rank == 1 else a
    w = graph.reshape(b, (1, b.size)) if b.rank == 1 else _swapped(graph, b)
    out = product(x, w)
    *batch, rows, columns = out.shape
    return graph.reshape(out, [*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)])


def _real_product(graph: Builder, x: Node, w: Node) -> Node:
    factors = bind(graph, x, w, channel_axis=w.rank - 2)
    sums = products.matmul(graph, *factors)
    return products.real(graph, sums, factors, sums.rank - 1, None, FLOAT32)


@bridge("MatMul")
def matmul(graph: Builder, op: Op) -> Node:
    out = _as_numpy_does(graph, op[0], op[1], lambda x, w: _real_product(graph, x, w))
    return graph.cast(out, op[0].dtype)


@bridge("Gemm")
def gemm(graph: Builder, op: Op) -> Node:
    a = op[0]
    b = op[1]
    c = op.optional(2)
    valid(b.rank == 2, "The second operand is not a matrix.")
    a = _swapped(graph, a) if op.get("transA") and a.rank > 1 else a
    b = _swapped(graph, b) if op.get("transB") else b
    out = _as_numpy_does(graph, a, b, lambda x, w: _real_product(graph, x, w))
    alpha, beta = op.get("alpha", 1.0), op.get("beta", 1.0)
    if c is None or beta == 0 or c.constant:
        bias = c.constant.array().astype(FLOAT32) * beta if c and c.constant and beta else 0
        return graph.affine(out, np.array(alpha), np.array(bias), a.dtype)
    return graph.map(lambda y, c: y * alpha + c * beta, out, c, dtype=a.dtype)


def _terms(op: Op) -> list[str]:
    """The letters of each operand of an Einsum, and then of its result."""
    return re.split(",|->", op.get("equation").replace(" ", ""))


@constraint(
    "The equation must have two operands and `->`, no `...`, "
    "and each letter in two or three terms, once."
)
def _plain_product(op: Op) -> str | None:
    equation = op.get("equation")
    terms = _terms(op)
    explicit = len(terms) == 3 and "->" in equation and "." not in equation
    no_diagonal = all(len(set(term)) == len(term) for term in terms)
    paired = all(equation.count(letter) > 1 for term in terms for letter in term)
    return None if explicit and no_diagonal and paired else f"it is {equation!r}"


def _sizes(op: Op) -> dict[str, int]:
    left, right, _ = _terms(op)
    return dict(zip(left + right, op[0].shape + op[1].shape, strict=True))


@constraint("The operands must not broadcast.")
def _equal_sizes(op: Op) -> str | None:
    if op[0].shape == tuple(map(_sizes(op).get, _terms(op)[0])):
        return None
    return f"their shapes are {list(op[0].shape)} and {list(op[1].shape)}"


@bridge("Einsum", needs=[_plain_product, _equal_sizes])
def einsum(graph: Builder, op: Op) -> Node:
    """As a batched product, between transposes that are free."""
    left, right, result = _terms(op)
    sizes = _sizes(op)
    batch = [c for c in result if c in left and c in right]
    rows, columns = ([c for c in result if c not in other] for other in (right, left))
    summed = [c for c in left if c not in result]

    def matrix(x: Node, term: str, kept: list[str]) -> Node:
        lined = graph.transpose(x, [term.index(c) for c in batch + kept + summed])
        flat = (math.prod(sizes[c] for c in group) for group in (kept, summed))
        return graph.reshape(lined, [*(sizes[c] for c in batch), *flat])

    out = _real_product(graph, matrix(op[0], left, rows), matrix(op[1], right, columns))
    letters = batch + rows + columns
    out = graph.reshape(graph.cast(out, op[0].dtype), [sizes[c] for c in letters])
    return graph.transpose(out, [letters.index(c) for c in result])


@constraint("A zero point must be a scalar or a vector.")
def _flat_zero_points(op: Op) -> str | None:
    deep = [zero for zero in op.inputs[2:] if zero and zero.rank > 1 and scalar(zero) is None]
    return f"one has the shape {list(deep[0].shape)}" if deep else None


@bridge("MatMulInteger", needs=[_flat_zero_points])
def matmul_integer(graph: Builder, op: Op) -> Node:
    def product(x: Node, w: Node) -> Node:
        factors = []
        for operand, zero in ((x, op.optional(2)), (w, op.optional(3))):
            factor = integer_factor(operand, zero)
            if isinstance(factor.zero, Node):
                factor = replace(factor, zero=graph.reshape(factor.zero, (factor.zero.size, 1)))
            factors.append(factor)
        return graph.cast(products.matmul(graph, *factors), INT32)

    return _as_numpy_does(graph, op[0], op[1], product)
