"""What two operators have to share, to stand for each other in two turns of a block."""

import dataclasses
import enum
from collections.abc import Hashable, Mapping

import numpy as np

from lite_mlu.network.ir import SourceOp
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import INT32, INT64

_LARGEST_SETTING = 64  # elements


def signature_of(op: SourceOp, constants: Mapping[str, Constant]) -> Hashable:
    if op.bodies:
        return id(op)
    inputs = (_constant(constants[name]) if name in constants else bool(name) for name in op.inputs)
    outputs = tuple(map(bool, op.outputs))
    return op.kind, op.type, op.version, _frozen(op.attributes), tuple(inputs), outputs


def is_setting(constant: Constant) -> bool:
    """Whether converters read its values: a number, or a few integers such as a shape."""
    return constant.size <= (_LARGEST_SETTING if constant.dtype in (INT32, INT64) else 1)


def _constant(constant: Constant) -> Hashable:
    if is_setting(constant):
        return _frozen(constant.array())
    narrow = constant.narrow
    return constant.dtype, constant.shape, narrow and narrow.codes.dtype


def _frozen(value: object) -> Hashable:
    if value is None or isinstance(value, int | float | str | bytes | enum.Enum | np.dtype):
        return repr(value)  # which tells 1 from 1.0, and 0.0 from -0.0
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if dataclasses.is_dataclass(value):
        return _frozen(vars(value))
    return value if isinstance(value, frozenset) else id(value)
