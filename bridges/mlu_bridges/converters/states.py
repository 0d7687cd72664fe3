"""The operators by which a decoder's step serves any length of its cache, up to a capacity."""

from mlu_bridges import graph as ops
from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, bridge, valid


@bridge("lite.Append")
def append(graph: Builder, op: Op) -> Node:
    state, new, axis = op[0], op[1], op.get("axis")
    others = {(x.dtype, x.shape[:axis], x.shape[axis + 1 :]) for x in (state, new)}
    valid(len(others) == 1, f"Cannot add {list(new.shape)} to the cache {list(state.shape)}.")
    places = op.get("at"), op.get("filled")
    return graph.add(ops.Append, state.dtype, state.shape, state, new, axis, *places)


@bridge("lite.Within")
def within(graph: Builder, op: Op) -> Node:
    mask = op[0]
    return graph.add(ops.Within, mask.dtype, mask.shape, mask, op.get("length"), op.get("extent"))
