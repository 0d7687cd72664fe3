"""An operator of the user's model, as a converter sees it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from mlu_bridges.graph import Node
from mlu_bridges.refusals import NotConstant
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error

T = TypeVar("T")


class _NotedAttributes(Mapping[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Operands(Generic[T]):
    """An operator's inputs by position, and its attributes by name.

    It notes what is read, so that nothing which the model says can be ignored by accident.
    """

    def __init__(self, inputs: Sequence[T | None], attributes: Mapping[str, Any]) -> None:
        self._inputs = inputs
        self._read_inputs: set[int] = set()
        self.attributes = _NotedAttributes(attributes)

    def __getitem__(self, position: int) -> T:
        value = self.optional(position)
        if value is None:
            raise Error(f"Input {position} is missing.")
        return value

    def optional(self, position: int) -> T | None:
        self._read_inputs.add(position)
        return self._inputs[position] if position < len(self._inputs) else None

    @property
    def inputs(self) -> Sequence[T | None]:
        self._read_inputs.update(range(len(self._inputs)))
        return self._inputs

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def ignore(self, *keys: str | int) -> None:
        """Attributes by name, and inputs by position, that cannot change this result."""
        self.attributes.read.update(key for key in keys if isinstance(key, str))
        self._read_inputs.update(key for key in keys if isinstance(key, int))

    @property
    def unread_inputs(self) -> list[int]:
        present = (position for position, value in enumerate(self._inputs) if value)
        return [position for position in present if position not in self._read_inputs]

    @property
    def unread_attributes(self) -> list[str]:
        return [name for name in self.attributes if name not in self.attributes.read]


class Op(Operands[Node]):
    """An operator with the meaning that ONNX gives it in opset `version`."""

    def __init__(
        self,
        type: str,
        version: int,
        inputs: Sequence[Node | None],
        attributes: Mapping[str, Any],
        outputs: int = 1,
    ) -> None:
        super().__init__(inputs, attributes)
        self.type = type
        self.version = version
        self.outputs = outputs

    @property
    def given(self) -> list[Node]:
        """The inputs that are present."""
        return [node for node in self.inputs if node]

    def constant(self, position: int, rule: str = "An input must be constant.") -> Array:
        """The values of an input. If only a run gives them, the operator goes to the host."""
        constant = self[position].constant
        if constant is None:
            reason = f"{rule} Here input {position} is computed at run time."
            raise NotConstant(reason, self[position].name)
        return constant.array()

    def ints(self, name: str, position: int) -> list[int]:
        """Integers that were an attribute in early opsets and are an input in later ones."""
        if name in self.attributes:
            return list(self.attributes[name])
        if self.optional(position) is None:
            return []
        return [int(value) for value in self.constant(position).ravel()]
