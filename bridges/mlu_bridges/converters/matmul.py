"""Matrix products. One with a constant second operand is an fc."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mlu_bridges import products
from mlu_bridges.builder import Builder, is_known, scalar
from mlu_bridges.converters.experts import gathered
from mlu_bridges.factors import check_zero_point, integer_factor
from mlu_bridges.graph import Node
from mlu_bridges.registry import (
    Op,
    bridge,
    constraint,
    valid,
)
from mlu_sim.dtypes import FLOAT32, INT32
from mlu_sim.formula import Term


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


@bridge("MatMul")
def matmul(graph: Builder, op: Op) -> Node:
    out = _as_numpy_does(graph, op[0], op[1], lambda x, w: gathered.real_matmul(graph, x, w))
    return graph.cast(out, op[0].dtype)


@bridge("Gemm")
def gemm(graph: Builder, op: Op) -> Node:
    a = op[0]
    b = op[1]
    c = op.optional(2)
    valid(b.rank == 2, "The second operand is not a matrix.")
    a = _swapped(graph, a) if op.get("transA") and a.rank > 1 else a
    b = _swapped(graph, b) if op.get("transB") else b
    out = _as_numpy_does(graph, a, b, lambda x, w: gathered.real_matmul(graph, x, w))
    alpha, beta = op.get("alpha", 1.0), op.get("beta", 1.0)
    if c is None or beta == 0 or is_known(c):
        bias = c.constant.array().astype(FLOAT32) * beta if c and c.constant and beta else 0
        return graph.affine(out, np.array(alpha), np.array(bias), a.dtype)
    if alpha == beta == 1:
        return graph.map(Term.__add__, out, c, dtype=a.dtype)
    return graph.map(lambda y, c: y * alpha + c * beta, out, c, dtype=a.dtype)


@constraint("A zero point must be a scalar or a vector.")
def _flat_zero_points(op: Op) -> str | None:
    deep = [
        zero for zero in map(op.optional, (2, 3)) if zero and zero.rank > 1 and scalar(zero) is None
    ]
    return f"one has the shape {list(deep[0].shape)}" if deep else None


@bridge("MatMulInteger", needs=[_flat_zero_points])
def matmul_integer(graph: Builder, op: Op) -> Node:
    def product(x: Node, w: Node) -> Node:
        factors = []
        for operand, zero in ((x, op.optional(2)), (w, op.optional(3))):
            check_zero_point(zero, operand.shape[-2])
            factor = integer_factor(operand, zero)
            if isinstance(factor.zero, Node):
                factor = replace(factor, zero=graph.reshape(factor.zero, (factor.zero.size, 1)))
            factors.append(factor)
        return graph.cast(products.matmul(graph, *factors), INT32)

    return _as_numpy_does(graph, op[0], op[1], product)
