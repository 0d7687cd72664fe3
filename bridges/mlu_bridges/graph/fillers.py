"""Finds the tensors that hold a filler such as -inf, which stands for no value at all.

A maximum or a softmax drops it later. Until then it has to stay in a format that can hold it.
"""

import ml_dtypes
import numpy as np

from mlu_bridges.graph.ir import Graph
from mlu_bridges.graph.operators import Accumulating, Concat, Map, Node, Operator, Pad
from mlu_sim.dtypes import FLOAT16, FLOAT32
from mlu_sim.formula import Formula, Ref
from mlu_sim.isa.notation import Name

_LARGEST_VALUE = float(ml_dtypes.finfo(FLOAT16).max)
_PASSING_STEPS = ("copy", "cast", "select", "add", "sub", "mul")


def holding_fillers(graph: Graph) -> set[Name]:
    found: set[Name] = set()
    for op in graph.operators:
        passed_on = op.extras if isinstance(op, Accumulating) else op.reads
        inherits = not found.isdisjoint(passed_on)
        if isinstance(op, Accumulating | Map | Concat):  # a gather's table may be very large
            inherits |= any(_is_filled(graph.nodes[name]) for name in passed_on)
        if inherits or any(abs(value) > _LARGEST_VALUE for value in _literals_of(op)):
            found.add(op.out)
    return found


def _is_filled(node: Node) -> bool:
    """Whether it is a constant mask. A maximum drops only what is low."""
    if node.constant is None or node.dtype != FLOAT32 or node.kind != "const":
        return False
    return any(np.min(member.array()) < -_LARGEST_VALUE for member in node.constant.members)


def _literals_of(op: Operator) -> list[float]:
    """Those that can reach its result."""
    match op:
        case Pad(value=value):
            return [value]
        case Map(function=Formula() as formula) | Accumulating(epilogue=formula):
            steps = (step for step in formula.steps if step.op in _PASSING_STEPS)
            return [arg for step in steps for arg in step.args if not isinstance(arg, Ref)]
    return []
