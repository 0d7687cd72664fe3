"""Computes at build time what does not depend on the model's inputs."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lite_mlu.host import shapes
from lite_mlu.host.node import HostNode
from lite_mlu.host.runner import run_node
from lite_mlu.planning.walk.kinds import ELEMENTWISE
from mlu_bridges.graph import Node
from mlu_bridges.graph.constants import Constant
from mlu_bridges.graph.stacks import NotRepeatable
from mlu_sim import limits
from mlu_sim.dtypes import INT64, DType, Shape

# Operators that are random or give no tensor, by the start of their names.
_NEVER = ("Random", "Bernoulli", "Multinomial", "Dropout", "Sequence", "Optional", "SplitToSeq")
_SMALL = 4096  # elements; a fold of larger constants is remembered instead of hashed


def is_foldable(node: HostNode) -> bool:
    return not node.type.startswith(_NEVER)


def measured(node: HostNode, tensor: Node) -> Constant:
    """The result of Shape or Size."""
    start, end = node.attributes.get("start"), node.attributes.get("end")
    return Constant.of(
        np.array(tensor.shape[start:end] if node.kind == "Shape" else tensor.size, INT64)
    )


def empty_results(inferred: Sequence[tuple[DType, Shape] | None]) -> list[Constant] | None:
    """Results without elements need no kernel. onnxruntime's LSTM would abort on an empty batch."""
    empty = [known for known in inferred if known and 0 in known[1]]
    return (
        [Constant.of(np.zeros(shape, dtype)) for dtype, shape in empty]
        if len(empty) == len(inferred)
        else None
    )


def fold(node: HostNode, inputs: Sequence[Node]) -> list[Constant] | None:
    """The results for constant inputs, or None if one of them is no tensor."""
    if stack := next((x.constant for x in inputs if x.constant and x.constant.turns), None):
        return _in_each_turn(node, inputs, stack)
    inferred = shapes.infer(node, inputs)
    for dtype, shape in filter(None, inferred):
        limits.check_tensor("The result", shape, dtype.itemsize)
    if empty := empty_results(inferred):
        return empty
    constants = [tensor.constant for tensor in inputs if tensor.constant]
    compute = functools.cache(lambda: run_node(node, [constant.array() for constant in constants]))

    def remembered(i: int) -> Constant:
        return Constant.made((node.key, i, *constants), lambda: Constant.stored(compute()[i]))

    if node.schema and all(inferred) and sum(tensor.size for tensor in inputs) > _SMALL:
        return [remembered(i) for i in range(len(inferred))]
    tensors = all(isinstance(result, np.ndarray) for result in compute())
    return list(map(Constant.of, compute())) if tensors else None


def _in_each_turn(node: HostNode, inputs: Sequence[Node], stack: Constant) -> list[Constant]:
    """The results have the same shapes in each only if values cannot decide those."""
    if node.kind not in ELEMENTWISE:
        raise NotRepeatable

    def result(turn: int) -> Constant:
        own = [replace(x, constant=x.constant and x.constant.in_turn(turn)) for x in inputs]
        results = fold(node, own)
        assert results
        return results[0]

    return [stack.by_turn((node.key, *(x.constant for x in inputs)), result)]
