"""What planning knows of a value."""

from typing import TypeAlias

from lite_mlu.expansions.emitter import Value
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import DType, Shape

# All of it, its type and shape, or that it is no tensor.
Known: TypeAlias = Constant | tuple[DType, Shape] | None


def known_of(value: Value | None) -> Known:
    if value is None or value.node is None:
        return None
    return value.constant or (value.dtype, value.shape)
