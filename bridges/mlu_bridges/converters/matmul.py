"""Matrix products. One with a constant second operand is an fc."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mlu_bridges import products
from mlu_bridges.bind import bind, integer_factor
from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, bridge, require, valid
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
    a, b, c = op[0], op[1], op.optional(2)
    valid(b.rank == 2, "The second operand is not a matrix.")
    a = _swapped(graph, a) if op.get("transA") and a.rank > 1 else a
    b = _swapped(graph, b) if op.get("transB") else b
    out = _as_numpy_does(graph, a, b, lambda x, w: _real_product(graph, x, w))
    alpha, beta = op.get("alpha", 1.0), op.get("beta", 1.0)
    if c is None or beta == 0 or c.constant:
        bias = c.constant.array().astype(FLOAT32) * beta if c and c.constant and beta else 0
        return graph.affine(out, np.array(alpha), np.array(bias), a.dtype)
    return graph.map(lambda y, c: y * alpha + c * beta, out, c, dtype=a.dtype)


@bridge("Einsum")
def einsum(graph: Builder, op: Op) -> Node:
    """As a batched product, between transposes that are free."""
    operands, _, result = op.get("equation", "").replace(" ", "").partition("->")
    rule = "It has two operands and `->`, no `...`, and each letter is in two or three terms, once."
    terms = [*operands.split(","), result]
    require(len(terms) == 3 and "->" in op.get("equation") and "." not in operands, rule)
    left, right, _ = terms
    require(
        all(len(set(t)) == len(t) for t in terms)
        and all("".join(terms).count(c) > 1 for c in operands if c != ","),
        rule,
    )
    sizes = dict(zip(left + right, op[0].shape + op[1].shape, strict=True))
    require(op[0].shape == tuple(map(sizes.get, left)), "The operands do not broadcast.")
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


@bridge("MatMulInteger")
def matmul_integer(graph: Builder, op: Op) -> Node:
    def product(x: Node, w: Node) -> Node:
        factors = []
        for operand, zero in ((x, op.optional(2)), (w, op.optional(3))):
            factor = integer_factor(operand, zero)
            if isinstance(factor.zero, Node):
                require(factor.zero.rank <= 1, "A zero point is a scalar or a vector.")
                factor = replace(factor, zero=graph.reshape(factor.zero, (factor.zero.size, 1)))
            factors.append(factor)
        return graph.cast(products.matmul(graph, *factors), INT32)

    return _as_numpy_does(graph, op[0], op[1], product)
