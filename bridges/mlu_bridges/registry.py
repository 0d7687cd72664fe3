"""The converters by operator type, and all that one needs to import besides the builder."""

import importlib
import importlib.metadata
import pkgutil
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from mlu_bridges.builder import Builder
from mlu_bridges.constraints import Constraint, attribute, constant, constraint, only_first_output
from mlu_bridges.graph import Node
from mlu_bridges.op import Op
from mlu_bridges.refusals import axis_of, require, valid
from mlu_sim.errors import Error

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

ENTRY_POINT_GROUP = "lite_mlu.bridges"
_BUILT_IN_PACKAGE = "mlu_bridges.converters"
Converter: TypeAlias = Callable[[Builder, Op], Node | Sequence[Node]]


@dataclass(frozen=True)
class Bridge:
    """A converter, and the constraints under which it takes an operator."""

    converter: Converter
    constraints: tuple[Constraint, ...]

    @property
    def name(self) -> str:
        return f"{self.converter.__module__}.{self.converter.__qualname__}"

    @property
    def is_built_in(self) -> bool:
        return self.converter.__module__.startswith(f"{_BUILT_IN_PACKAGE}.")

    def convert(self, graph: Builder, op: Op) -> Sequence[Node]:
        """The operator's results, or a Refusal."""
        for needed in self.constraints:
            needed.check(op)
        results = self.converter(graph, op)
        return [results] if isinstance(results, Node) else results


_built_in: dict[str, Bridge] = {}
_users: dict[str, Bridge] = {}


def bridge(*types: str, needs: Sequence[Constraint] = ()) -> Callable[[Converter], Converter]:
    """Register a converter. A type outside ONNX's own domain is written `domain.Type`.

    An operator that breaks one of `needs` goes to the host. A user's converter takes the place of
    a built-in one.
    """
    if not types or not all(isinstance(type_, str) for type_ in types):
        raise Error('Name the operator, as in @bridge("Hardmax").')

    def register(converter: Converter) -> Converter:
        new = Bridge(converter, tuple(needs))
        table = _built_in if new.is_built_in else _users
        for type_ in types:
            # The same name again is a notebook's cell, or a module, that has been run again.
            if table.get(type_, new).name != new.name:
                raise Error(f"{type_} has two converters: {table[type_].name} and {new.name}.")
        table.update(dict.fromkeys(types, new))
        return converter

    return register


@cache
def converters() -> Mapping[str, Bridge]:
    """Ours, those of installed packages, and any that are registered later."""
    package = importlib.import_module(_BUILT_IN_PACKAGE)
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except (ImportError, AttributeError) as fault:
            raise Error(f"The converters of {entry.value} cannot be loaded: {fault}") from fault
    return ChainMap(_users, _built_in)
