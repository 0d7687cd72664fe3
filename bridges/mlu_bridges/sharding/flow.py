"""How a graph's tensors stand to its weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from mlu_bridges import graph as ops
from mlu_bridges.graph import Graph, Node, Operator
from mlu_sim.isa.notation import Name


def has_weights(op: Operator, nodes: Mapping[Name, Node]) -> bool:
    return isinstance(op, ops.Product) and nodes[op.w].constant is not None


def constant_bytes(node: Node) -> int:
    """Over all turns."""
    return node.size * node.dtype.itemsize * (node.constant.turns or 1) if node.constant else 0


def in_loops(operators: Sequence[Operator]) -> Iterator[list[Operator]]:
    """The operators of each loop."""
    starts = (number for number, op in enumerate(operators) if isinstance(op, ops.Enter))
    ends = (number for number, op in enumerate(operators) if isinstance(op, ops.Collect))
    return (list(operators[start : end + 1]) for start, end in zip(starts, ends, strict=True))


class Flow:
    def __init__(self, graph: Graph) -> None:
        self._nodes = nodes = graph.nodes
        self.users = graph.users()
        self.producers = {op.out: op for op in graph.operators}
        self.positions = {name: number for number, name in enumerate(self.producers)}
        self.in_loops = {op.out for loop in in_loops(graph.operators) for op in loop}
        self.after_weights = {name for name, node in nodes.items() if node.remote}
        for op in graph.operators:
            is_start = has_weights(op, nodes) or isinstance(op, ops.Carry | ops.Leave)
            if is_start or not self.after_weights.isdisjoint(op.reads):
                self.after_weights.add(op.out)
        self._needing_all: set[Name] = set()
        for op in reversed(graph.operators):
            is_end = has_weights(op, nodes) or isinstance(op, ops.Carry | ops.Leave | ops.Send)
            if is_end or (not isinstance(op, ops.Reduce) and self.need_all(self.users[op.out])):
                self._needing_all.add(op.out)

    def need_all(self, readers: Iterable[Name | None]) -> bool:
        """Whether what they read goes on to other layers, and not only to totals and outputs."""
        return not self._needing_all.isdisjoint(readers)

    def is_from_the_host(self, name: Name) -> bool:
        node = self._nodes[name]
        return not (name in self.producers or node.constant or node.remote)
