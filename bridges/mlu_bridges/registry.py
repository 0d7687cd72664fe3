"""The converters by operator type, and all that one needs to import besides the builder."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from mlu_bridges.builder import Builder
from mlu_bridges.constraints import Constraint, attribute, constant, constraint, only_first_output
from mlu_bridges.graph import Node
from mlu_bridges.op import Op
from mlu_bridges.refusals import axis_of, require, valid

__all__ = [
    "Bridge",
    "Op",
    "attribute",
    "axis_of",
    "bridge",
    "constant",
    "constraint",
    "converters",
    "only_first_output",
    "require",
    "valid",
]

Converter: TypeAlias = Callable[[Builder, Op], Node | Sequence[Node]]


@dataclass(frozen=True)
class Bridge:
    """A converter, and the constraints under which it takes an operator."""

    converter: Converter
    constraints: tuple[Constraint, ...]

    def convert(self, graph: Builder, op: Op) -> Sequence[Node]:
        """The operator's results, or a Refusal."""
        for needed in self.constraints:
            needed.check(op)
        results = self.converter(graph, op)
        return [results] if isinstance(results, Node) else results


_CONVERTERS: dict[str, Bridge] = {}


def bridge(*types: str, needs: Sequence[Constraint] = ()) -> Callable[[Converter], Converter]:
    """Register a converter. A type outside ONNX's own domain is written `domain.Type`."""

    def register(converter: Converter) -> Converter:
        _CONVERTERS.update(dict.fromkeys(types, Bridge(converter, tuple(needs))))
        return converter

    return register


@cache
def converters() -> Mapping[str, Bridge]:
    package = importlib.import_module("mlu_bridges.converters")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _CONVERTERS
