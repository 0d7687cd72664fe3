"""Results to which every card has a share to add. They stay so for as long as that can go on."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from mlu_bridges import graph as ops
from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node, Operator
from mlu_bridges.sharding.linearity import IS_FIRST_CARD, on_shares
from mlu_bridges.sharding.moves import only_where
from mlu_bridges.sharding.ties import Nodes, ties
from mlu_sim.conversion import Conversion, as_formula
from mlu_sim.dtypes import BOOL, FLOAT16, FLOATS
from mlu_sim.isa.notation import Name

# Adds an operator with these operands, and with the whole of any other.
Emit: TypeAlias = Callable[[Operator, Mapping[Name, Node]], Node]
_MOVES = ops.Reshape, ops.Transpose, ops.Slice, ops.Gather


class Share(NamedTuple):
    """The value is the sum of `node` over the cards.

    With `owned`, which has the first axes of `node`, each element is that of the one card on which
    this is true, and means nothing on the others.
    """

    node: Node
    owned: Node | None = None

    @property
    def bytes(self) -> int:
        return self.node.size * self.node.dtype.itemsize

    def addend(self, graph: Builder) -> Node:
        if self.owned is None:
            return self.node
        spread = (*self.owned.shape, *[1] * (self.node.rank - self.owned.rank))
        rows = graph.add(ops.Gapped, self.node.dtype, self.node.shape, self.node)
        return only_where(graph, graph.reshape(self.owned, spread), rows)


def of_owned_rows(
    graph: Builder, op: Operator, shares: Mapping[Name, Share], nodes: Nodes, emit: Emit
) -> Share | None:
    """If the operator keeps the rows apart, any card can apply it to its own."""
    (owned, *others) = {share.owned for share in shares.values()}
    if owned is None or others or nodes[op.out].dtype == BOOL:
        return None
    operands = {name: share.node for name, share in shares.items()}
    if isinstance(op, ops.Gather) and (op.axis, op.along, owned.rank) == (0, False, 1):
        if list(shares) != [op.x]:
            return None
        out = emit(op, operands)
        gather = graph.operators[out.name]
        assert isinstance(gather, ops.Gather)
        return Share(out, graph.gather(owned, graph.nodes[gather.indices], 0))
    if not all(_keeps_rows(op, name, owned, nodes) for name in shares):
        return None
    converts = isinstance(op, ops.Map) and isinstance(op.function, Conversion)
    if converts and nodes[op.out].dtype == FLOAT16:  # an overflow would stop the run
        operands = {name: share.addend(graph) for name, share in shares.items()}
    return Share(emit(op, operands), owned)


def _keeps_rows(op: Operator, name: Name, owned: Node, nodes: Nodes) -> bool:
    x, out = nodes[name], nodes[op.out]
    if out.shape[: owned.rank] != owned.shape:
        return False
    if isinstance(op, ops.Reshape):
        return True
    is_simple = isinstance(op, ops.Map | ops.Reduce | ops.Pad | ops.Slice)
    if not (is_simple or (isinstance(op, ops.Gather) and name == op.x)):
        return False
    axes = dict(ties(op, nodes).operands)[name]
    return len(axes) == x.rank and list(axes[: owned.rank]) == list(range(owned.rank))


def of_addends(
    graph: Builder, op: Operator, shares: Mapping[Name, Share], nodes: Nodes, emit: Emit
) -> Share | None:
    """If the operator is linear in them, any card can apply it to its own."""
    if isinstance(op, ops.Map):
        formula = as_formula(op.function, nodes[op.inputs[0]].dtype, nodes[op.out].dtype)
        linear = on_shares(formula, [at for at, name in enumerate(op.inputs) if name in shares])
        has_integers = any(nodes[name].dtype not in FLOATS for name in shares)
        truncates = has_integers and any(step.op == "div" for step in formula.steps)
        if not linear or truncates or nodes[op.out].dtype not in FLOATS:
            return None
        if linear.asks_for_first:
            op = replace(op, function=linear.formula, inputs=(*op.inputs, IS_FIRST_CARD))
    elif isinstance(op, ops.Reduce):
        if op.kind != "add":
            return None
    elif not (isinstance(op, _MOVES) and list(shares) == [op.x]):
        return None
    return Share(emit(op, {name: share.addend(graph) for name, share in shares.items()}))
