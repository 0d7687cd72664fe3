"""Says why an operator of a finished graph was not fused with those that read its result."""

from collections.abc import Mapping
from dataclasses import replace

from mlu_bridges import graph as ops


def why_apart(op: ops.Operator, graph: ops.Graph, names: Mapping[str, str]) -> str:
    """It follows the conditions of the rules in `fusion`. Layers get their `names`, if any."""
    users = graph.users()[op.out]
    readers = [
        replace(reader, layer=names.get(reader.layer, reader.layer))
        for reader in graph.operators
        if reader.out in users
    ]
    if None in users:
        return "Its result is an output of the subgraph."
    if len(readers) > 1:
        layers = ", ".join(sorted({reader.layer for reader in readers}))
        return f"Its result has {len(readers)} readers, in {layers}, so it has to be stored."
    (reader,) = readers
    if isinstance(reader, ops.Carry | ops.Leave | ops.Collect) or (
        graph.in_blocks.get(op.out) != graph.in_blocks.get(reader.out)
    ):
        return "Its result crosses the edge of a block or a loop."
    if isinstance(reader, ops.Alias):
        return f"{reader.layer} sees its result under other axes. That view costs no cycles."
    takers = (ops.Map, ops.Reduce) if isinstance(op, ops.Map) else (ops.Map,)
    if not (isinstance(op, ops.Map | ops.Accumulating) and isinstance(reader, takers)):
        kinds = (type(own).__name__.lower() for own in (op, reader))
        return f"Its reader is {reader.layer}, and no rule fuses {' with '.join(kinds)}."
    if isinstance(reader, ops.Reduce) and len(reader.inputs) > 1:
        return f"The reduction of {reader.layer} has other inputs too."
    if isinstance(reader, ops.Map) and graph.nodes[op.out].shape != graph.nodes[reader.out].shape:
        return f"{reader.layer} broadcasts its result, and would compute it many times over."
    return f"{reader.layer} is fused with another operator, or both would make too long a formula."
