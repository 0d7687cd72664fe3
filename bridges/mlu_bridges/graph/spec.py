"""What makes an MLU graph legal. Checked after each stage, so a fault shows where it is made."""

from collections.abc import Sequence

from mlu_bridges.graph import ir as ops
from mlu_bridges.graph.ir import Graph, Node, Operator
from mlu_sim.dtypes import Shape
from mlu_sim.formula import Formula


def fault_in(graph: Graph) -> str | None:
    known = set(graph.inputs.values()) | {
        n for n, node in graph.nodes.items() if node.kind != "tensor"
    }
    for operator in graph.operators:
        if missing := [name for name in operator.reads if name not in known]:
            return f"{operator.out} reads {missing[0]} before it is computed."
        if operator.out in known:
            return f"{operator.out} is written twice."
        known.add(operator.out)
        out = graph.nodes[operator.out]
        if sorted(out.layout) != list(range(out.rank)):
            return f"The layout of {out.name} is no order of its axes."
        if not _well_formed(operator, out, [graph.nodes[name] for name in operator.reads], graph):
            return f"The operands of {out.name} do not fit its {type(operator).__name__.lower()}."
    missing = [name for name in graph.outputs.values() if name not in known]
    return f"Nothing computes the output {missing[0]}." if missing else None


def _broadcast_to(nodes: Sequence[Node], shape: Shape) -> bool:
    return all(
        node.rank <= len(shape)
        and all(n in (1, full) for n, full in zip(node.shape[::-1], shape[::-1], strict=False))
        for node in nodes
    )


def _well_formed(operator: Operator, out: Node, inputs: Sequence[Node], graph: Graph) -> bool:
    match operator:
        case ops.Map(function=function):
            counted = not isinstance(function, Formula) or function.arity == len(inputs)
            return counted and _broadcast_to(inputs, out.shape)
        case ops.Accumulating(epilogue=epilogue, extras=extras):
            return epilogue.arity == 1 + len(extras) and _broadcast_to(
                [graph.nodes[n] for n in extras], out.shape
            )
        case ops.Transpose() | ops.Reshape() | ops.Concat():
            return sum(node.size for node in inputs) == out.size and inputs[0].dtype == out.dtype
    return inputs[0].dtype == out.dtype
