"""The converters by operator type, and the operator as a converter sees it."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from mlu_bridges.graph import Node
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error

if TYPE_CHECKING:
    from mlu_bridges.builder import Builder


T = TypeVar("T")


class Refusal(Exception):
    """The operator is valid, but not for the chip. The message is the rule that it breaks."""


def require(holds: object, rule: str) -> None:
    """Leave the operator to the host unless `rule` holds. The rules are gathered into the docs."""
    if not holds:
        raise Refusal(rule)


def valid(holds: object, fault: str) -> None:
    """Reject an operator that no runtime could run."""
    if not holds:
        raise Error(fault)


class Operands(Generic[T]):
    """An operator's inputs by position, and its attributes by name."""

    inputs: Sequence[T | None]
    attributes: Mapping[str, Any]

    def __getitem__(self, position: int) -> T:
        value = self.optional(position)
        if value is None:
            raise Error(f"Input {position} is missing.")
        return value

    def optional(self, position: int) -> T | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)


@dataclass(frozen=True)
class Op(Operands[Node]):
    """An operator with the meaning that ONNX gives it in opset `version`."""

    type: str
    version: int
    inputs: Sequence[Node | None]
    attributes: Mapping[str, Any]
    outputs: int = 1

    @property
    def given(self) -> list[Node]:
        return [node for node in self.inputs if node]

    def constant(self, position: int, rule: str) -> Array:
        constant = self[position].constant
        if constant is None:
            raise Refusal(rule)
        return constant.array()

    def ints(self, name: str, position: int, rule: str) -> list[int] | None:
        """Integers that were an attribute in early opsets and are an input in later ones."""
        if name in self.attributes:
            return list(self.attributes[name])
        if self.optional(position) is None:
            return None
        return [int(value) for value in self.constant(position, rule).ravel()]


def axis_of(axis: int, rank: int) -> int:
    valid(-rank <= axis < rank, f"There is no axis {axis} in a tensor with {rank} axes.")
    return axis % rank


Converter: TypeAlias = Callable[["Builder", Op], Node | Sequence[Node]]
_CONVERTERS: dict[str, Converter] = {}


def bridge(*types: str) -> Callable[[Converter], Converter]:
    """Register a converter. A type outside ONNX's own domain is written `domain.Type`."""

    def register(converter: Converter) -> Converter:
        _CONVERTERS.update(dict.fromkeys(types, converter))
        return converter

    return register


@cache
def converters() -> Mapping[str, Converter]:
    package = importlib.import_module("mlu_bridges.converters")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _CONVERTERS
