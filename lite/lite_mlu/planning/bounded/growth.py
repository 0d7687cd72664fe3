"""How values depend on the length of the past, while the walk has them at its greatest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lite_mlu.expansions.emitter import Emitter, Value, Values
from lite_mlu.host.node import HostNode
from lite_mlu.planning.bounded.bounds import Bounds, Unbounded
from mlu_bridges.builder import along
from mlu_sim.dtypes import INT32, Array


@dataclass(frozen=True)
class Padded:
    """Along an axis, `slope` places at the end mean nothing for each token that the past lacks."""

    axis: int
    slope: int = 1
    is_zero: bool = False  # in those places, except beside real elements that are NaN too


@dataclass(frozen=True, eq=False)
class Sloped:
    """A constant of integers, such as a shape, which grow by `slopes` with each token."""

    slopes: Array


@dataclass(frozen=True)
class Ring:
    """A cache that holds only the latest tokens."""

    window: int


Growth: TypeAlias = Padded | Sloped | Ring


@dataclass
class Growths:
    """What one walk knows. A value that it does not list is the same for any length."""

    bounds: Bounds
    past: Value  # its length, as the chip has it
    of: dict[Value, Growth]
    states: dict[Value, Value]  # for each past that nothing has been appended to yet

    def size_at(self, value: Value, past: int) -> int:
        """Along its padded axis."""
        padded = self.of[value]
        assert isinstance(padded, Padded)
        return value.shape[padded.axis] - padded.slope * (self.bounds.high - past)


@dataclass(frozen=True)
class Visit:
    """An operator that reads a value that grows, and what a rule can do about it."""

    node: HostNode
    inputs: Values
    growths: Growths
    g: Emitter
    emit: Callable[[HostNode, Values], Values]
    is_on_chip: bool

    def __getitem__(self, position: int) -> Value:
        value = self.inputs[position]
        assert value
        return value

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def given(self) -> list[Value]:
        return [value for value in self.inputs if value]

    @property
    def bounds(self) -> Bounds:
        return self.growths.bounds

    def growth(self, value: Value | None) -> Growth | None:
        return self.growths.of.get(value) if value else None

    def padding(self, value: Value | None) -> Padded | None:
        growth = self.growth(value)
        return growth if isinstance(growth, Padded) else None

    def slopes(self, value: Value) -> Array:
        """Of a constant whose elements all mean something."""
        growth = self.growth(value)
        shown(value.constant and not isinstance(growth, Padded))
        return growth.slopes if isinstance(growth, Sloped) else np.zeros(value.shape, int)

    def ints(self, name: str, position: int) -> list[int] | None:
        """An attribute or an input that does not grow, if there is either."""
        if name in self.node.attributes:
            return list(self.node.attributes[name])
        value = self.optional(position)
        shown(not value or not self.slopes(value).any())
        return self.g.read(value).ravel().tolist() if value else None

    def marked(self, value: Value, growth: Growth | None) -> Value:
        result = Value(value.node)
        shown(value.node)
        if growth and not (isinstance(growth, Sloped) and not growth.slopes.any()):
            self.growths.of[result] = growth
        return result

    def plain(self, value: Value) -> Value:
        """As the walk has it, for an operator that takes no notice of its growth."""
        return Value(value.node) if self.growth(value) else value

    def as_data(self, value: Value) -> Value:
        """The same, but integers that grow are computed by each run."""
        growth = self.growth(value)
        if not isinstance(growth, Sloped):
            return self.plain(value)
        return self.counted(self.g.read(value), growth.slopes)

    def counted(self, greatest: Array, slopes: Array) -> Value:
        """Integers that a run computes from the length of its past."""
        g, dtype = self.g, greatest.dtype
        gained = g("Mul", g("Cast", self.growths.past, to=dtype), slopes.astype(dtype))
        return g("Add", gained, np.asarray(greatest - slopes * self.bounds.high, dtype))

    def size(self, value: Value) -> Value:
        """Along its padded axis, as each run has it."""
        padded = self.padding(value)
        assert padded
        return self.counted(np.array(value.shape[padded.axis], INT32), np.array(padded.slope))

    def is_real(self, value: Value) -> Value:
        """Whether each place along its padded axis means something. It broadcasts to the value."""
        padded = self.padding(value)
        assert padded
        places = np.arange(value.shape[padded.axis], dtype=INT32)
        return self.g("Less", along(places, 0, value.rank - padded.axis), self.size(value))

    def results(self, inputs: Sequence[Value | None] | None = None) -> Values:
        """Of the operator itself, at the greatest length."""
        given = self.inputs if inputs is None else inputs
        return self.emit(self.node, [value and self.plain(value) for value in given])

    def result(self, growth: Growth | None, inputs: Sequence[Value | None] | None = None) -> Values:
        return [value and self.marked(value, growth) for value in self.results(inputs)]


Rule: TypeAlias = Callable[[Visit], Values]
RULES: dict[str, Rule] = {}


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    """Register what shows that operators of these kinds are exact on values that grow."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def shown(fact: object) -> None:
    if not fact:
        raise Unbounded
