"""Chooses the order in which each tensor's axes lie in memory.

Loads and stores take any strides, so no layout is wrong; one that does not suit only makes the
copies slow. Conv and pool write channels last and other operators follow their input. Layouts thus
change only at the subgraph's edge and before a reshape, inside a copy that happens anyway.
"""

from dataclasses import replace

from mlu_bridges import graph as ops
from mlu_bridges.graph import Graph, Layout, Node, Operator, channels_last, row_major
from mlu_bridges.graph.reshaping import layouts_for_reshape
from mlu_sim.formula import IDENTITY
from mlu_sim.isa.notation import Name

_SHORTEST_RUN = 8
LOOK_BACK = 16  # reshapes and transposes in a row; the bound keeps the pass linear


def assign_layouts(graph: Graph) -> Graph:
    nodes = dict(graph.nodes)
    producers = {operator.out: operator for operator in graph.operators}

    def request(name: Name, layout: Layout, at_any_cost: bool) -> None:
        """Have the operator behind a tensor write it in a layout."""
        chain: list[Node] = []
        while isinstance(operator := producers.get(name), ops.Transpose | ops.Reshape):
            if len(chain) == LOOK_BACK:
                return
            chain.append(replace(nodes[name], layout=layout))
            if isinstance(operator, ops.Transpose):
                layout = tuple(operator.order[axis] for axis in layout)
            else:
                layout = layouts_for_reshape(nodes[name].shape, layout, nodes[operator.x].shape)[1]
            name = operator.x
        root = replace(nodes[name], layout=layout)
        cheap = _innermost(root) == _innermost(nodes[name])
        if (
            operator
            and not isinstance(operator, ops.Alias | ops.Leave | ops.Append)
            and (cheap or at_any_cost)
        ):
            nodes.update({node.name: node for node in [*chain, root]})

    operators: list[Operator] = []
    for operator in graph.operators:
        out = nodes[operator.out]
        if isinstance(operator, ops.Gather) and (turned := _turned_for(operator, nodes)):
            nodes[turned.name] = turned
            operators.append(ops.Map(turned.name, (operator.x,), IDENTITY, **operator.origin))
            operator = replace(operator, x=turned.name)
        operators.append(operator)
        if isinstance(operator, ops.Reshape):
            x = nodes[operator.x]
            needed, layout = layouts_for_reshape(x.shape, x.layout, out.shape)
            if _significant(x.shape, needed) != _significant(x.shape, x.layout):
                request(x.name, needed, at_any_cost=False)
        else:
            layout = _natural(operator, nodes)
        nodes[out.name] = replace(out, layout=layout)
    for name in graph.outputs.values():
        request(name, row_major(nodes[name].rank), at_any_cost=True)
    return replace(graph, nodes=nodes, operators=tuple(operators))


def _turned_for(gather: ops.Gather, nodes: dict[Name, Node]) -> Node | None:
    """A copy of its source from which it takes whole runs, where it would take single elements."""
    x = nodes[gather.x]
    order = _significant(x.shape, x.layout)
    takes_most = nodes[gather.out].size >= x.size / 4
    if gather.along or order[-1:] != [gather.axis] or not takes_most:
        return None
    if x.size < _SHORTEST_RUN * x.shape[gather.axis]:
        return None
    # Neighbouring axes are often gathered next, so the channels go innermost if they can.
    long = (axis for axis in order[:-1] if x.shape[axis] >= _SHORTEST_RUN)
    innermost = next(long, order[-2])
    layout = (gather.axis, *(a for a in x.layout if a not in (gather.axis, innermost)), innermost)
    return Node("tensor", Name(f"{gather.out}_source"), x.dtype, x.shape, layout)


def _significant(shape: tuple[int, ...], layout: Layout) -> list[int]:
    return [axis for axis in layout if shape[axis] != 1]


def _innermost(node: Node) -> list[int]:
    return _significant(node.shape, node.layout)[-1:]


def _natural(operator: Operator, nodes: dict[Name, Node]) -> Layout:
    out = nodes[operator.out]
    inputs = [nodes[name] for name in operator.reads]
    match operator:
        case ops.Conv() | ops.Pool():
            return channels_last(out.rank)
        case ops.Product() | ops.Attention() | ops.Enter() | ops.Collect() | ops.Append():
            return row_major(out.rank)
        case ops.Send():
            return row_major(out.rank)
        case ops.Turn() | ops.Leave() | ops.Within():
            return inputs[0].layout
        case ops.Transpose(order=order):
            return tuple(map(order.index, inputs[0].layout))
        case ops.Gather(axis=axis, along=False):
            added = inputs[1].rank
            spread = {a: [a + (added - 1) * (a > axis)] for a in range(inputs[0].rank)}
            spread[axis] = list(range(axis, axis + added))
            return tuple(new for old in inputs[0].layout for new in spread[old])
    guide = max(inputs, key=lambda node: (node.constant is None, node.size))
    long_axes = _significant(guide.shape, guide.layout)
    if guide.size < out.size and long_axes == sorted(long_axes):
        return row_major(out.rank)  # where its axes of size 1 stand means nothing
    added = out.rank - guide.rank
    return (*range(added), *(axis + added for axis in guide.layout))
