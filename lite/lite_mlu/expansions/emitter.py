"""What an expansion works with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from mlu_bridges.graph import Node
from mlu_bridges.graph.constants import Constant
from mlu_bridges.op import Operands
from mlu_sim.dtypes import Array, DType, Shape
from mlu_sim.errors import Error

OPSET = 21  # of what expansions emit


@dataclass(frozen=True, eq=False)
class Value:
    """A value of the model. It has no node if it is no tensor or its shape is not known yet."""

    node: Node | None

    @property
    def tensor(self) -> Node:
        if self.node is None:
            raise Error("It needs the shape of a value that has none until the model runs.")
        return self.node

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return self.tensor.rank

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def constant(self) -> Constant | None:
        return self.node.constant if self.node else None


Values: TypeAlias = Sequence[Value | None]
# Numbers take the type of the first value among the inputs. Lists and ranges are int64.
Argument: TypeAlias = Value | Constant | Array | float | Sequence[int] | None


class Emitter(Protocol):
    def __call__(self, kind: str, /, *inputs: Argument, **attributes: Any) -> Value:
        """Emit an operator with one output."""

    def many(self, count: int, kind: str, /, *inputs: Argument, **attributes: Any) -> list[Value]:
        """Emit an operator with several."""

    def const(self, value: Constant | Array) -> Value: ...

    def codes(self, value: Value) -> Value | None:
        """The integers behind a float tensor that only holds them."""

    def watch(self, role: str, value: Value) -> None:
        """Make a value available to whoever inspects this operator."""

    def read(self, value: Value) -> Array:
        """The elements of a value. If they depend on data, the operator is planned at run time."""


class Call(Operands[Value]):
    """The operator that is being expanded."""

    def __init__(
        self, kind: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> None:
        super().__init__(inputs, attributes)
        self.kind = kind


Expansion: TypeAlias = Callable[[Emitter, Call], Value | Sequence[Value | None]]
EXPANSIONS: dict[str, Expansion] = {}


def expands(*kinds: str) -> Callable[[Expansion], Expansion]:
    def register(expansion: Expansion) -> Expansion:
        EXPANSIONS.update(dict.fromkeys(kinds, expansion))
        return expansion

    return register
