"""Which tensors can lie in the memory of a value that a block carries, and so need no copy."""

from collections.abc import Iterator

from mlu_bridges import graph as ops
from mlu_bridges.graph import Graph
from mlu_sim.isa.notation import Name

_WITHOUT_A_KERNEL = (
    ops.Alias,
    ops.Concat,
    ops.Append,
    ops.Carry,
    ops.Leave,
    ops.Enter,
    ops.Collect,
)


def written_into_carries(graph: Graph) -> Iterator[tuple[Name, Name]]:
    """Each with its carry: initial values that nothing else reads, and next ones."""
    users = graph.users()
    computed = {op.out for op in graph.operators if not isinstance(op, _WITHOUT_A_KERNEL)}
    positions = {op.out: position for position, op in enumerate(graph.operators)}
    leaves = {op.block: op for op in graph.operators if isinstance(op, ops.Leave)}
    for op in graph.operators:
        if isinstance(op, ops.Carry):
            if op.initial in computed and users[op.initial] == {op.out}:
                yield op.initial, op.out
            leave = leaves[op.block]
            following = leave.nexts[leave.carries.index(op.out)]
            is_its_own = following in graph.in_blocks and None not in users[following]
            if (
                following in computed
                and is_its_own
                and positions[following] > _last_read(graph, op)
            ):
                yield following, op.out


def _last_read(graph: Graph, carry: ops.Carry) -> int:
    """The position of the last operator that needs the old value."""
    names = {carry.out}
    last = 0
    for position, op in enumerate(graph.operators):
        reads = (op.x, *op.nexts) if isinstance(op, ops.Leave) else op.reads
        if not names.isdisjoint(reads):
            last = position
            names |= {op.out} if isinstance(op, ops.Alias) else set()
    return last if names.isdisjoint(graph.outputs.values()) else len(graph.operators)
