"""The operators of the mixtures that lite-mlu puts together itself."""

from mlu_bridges import products
from mlu_bridges.builder import Builder
from mlu_bridges.converters.experts import routing
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, bridge


@bridge("lite.Router")
def router(graph: Builder, op: Op) -> Node:
    """x by w[expert, width], in float32. Its few weights decide much, so nothing rounds them."""
    return products.float_matmul(graph, op[0], op[1])


@bridge("lite.Dispatch")
def dispatch(graph: Builder, op: Op) -> list[Node]:
    """From x[token, width] and its picks: the rows by expert, their experts, and their places."""
    experts, owners, places = routing.routed(graph, op[1], op.get("experts"))
    return [routing.picked(graph, op[0], owners), experts, places]


@bridge("lite.ExpertMatMul")
def expert_matmul(graph: Builder, op: Op) -> Node:
    sums = routing.product(graph, op[0], op[1], op[2], op.get("per_token"), op.optional(3))
    return graph.cast(sums, op[0].dtype)


@bridge("lite.Combine")
def combine(graph: Builder, op: Op) -> Node:
    return graph.cast(routing.mixed(graph, op[0], op[1], op[2]), op[0].dtype)
