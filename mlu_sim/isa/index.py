"""Integer expressions of loop variables, for addresses, extents and trip counts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mlu_sim.errors import Error
from mlu_sim.lazy import lazy

# An integer, or an array of them with one entry for each loop iteration and core.
Ints: TypeAlias = Any

_OPERATORS: dict[str, Callable[[Ints, Ints], Ints]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "min": np.minimum,
    "entry": lambda table, position: table.take(position, mode="clip"),
}
_LEAVE_ZERO = {("*", 0), ("%", 1)}
_CHANGE_NOTHING = {("+", 0), ("-", 0), ("*", 1), ("/", 1)}
_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "%": 2}


class Expression:
    def __add__(self, other: Index) -> Index:
        return combine("+", self, other)

    def __radd__(self, other: int) -> Index:
        return combine("+", other, self)

    def __sub__(self, other: Index) -> Index:
        return combine("-", self, other)

    def __rsub__(self, other: int) -> Index:
        return combine("-", other, self)

    def __mul__(self, other: Index) -> Index:
        return combine("*", other, self)

    def __rmul__(self, other: int) -> Index:
        return combine("*", other, self)

    def __floordiv__(self, other: int) -> Index:
        return combine("/", self, other)

    def __mod__(self, other: int) -> Index:
        return combine("%", self, other)


Index: TypeAlias = int | Expression


@dataclass(frozen=True)
class Variable(Expression):
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Operation(Expression):
    symbol: str
    left: Index
    right: Index

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        """Expressions are the keys of many caches, and are deep."""
        return hash((self.symbol, self.left, self.right))

    def __str__(self) -> str:
        if self.symbol == "min":
            return f"min({self.left}, {self.right})"
        if self.symbol == "entry":
            return f"entry({self.right})"
        binding = _BINDING[self.symbol]
        left, right = _bracketed(self.left, binding), _bracketed(self.right, binding + 1)
        return f"{left} {self.symbol} {right}" if binding == 1 else f"{left}{self.symbol}{right}"


CORE = Variable("core")
TABLE = Variable("(the kernel's table)")  # its value is a vector, and no text can name it


def entry(position: Index) -> Index:
    """Of the kernel's table. A position outside it stands for the nearer end."""
    return Operation("entry", TABLE, position)


def _bracketed(index: Index, binding: int) -> str:
    loose = isinstance(index, Operation) and _BINDING.get(index.symbol, 3) < binding
    return f"({index})" if loose else str(index)


def combine(symbol: str, left: Index, right: Index) -> Index:
    """`left symbol right`, simplified where that is obvious."""
    if symbol in "/%" and not (isinstance(right, int) and right > 0):
        raise Error(f"The divisor in {left} {symbol} {right} is not a positive number.")
    if isinstance(right, int):
        if isinstance(left, int):
            return min(left, right) if symbol == "min" else int(_OPERATORS[symbol](left, right))
        if (symbol, right) in _LEAVE_ZERO:
            return 0
        if (symbol, right) in _CHANGE_NOTHING:
            return left
    elif isinstance(left, int) and symbol in "+*":
        if (symbol, left) in _LEAVE_ZERO:
            return 0
        if (symbol, left) in _CHANGE_NOTHING:
            return right
    return Operation(symbol, left, right)


def evaluate(index: Index, variables: Mapping[str, Ints]) -> Ints:
    if isinstance(index, Operation):
        left, right = evaluate(index.left, variables), evaluate(index.right, variables)
        return _OPERATORS[index.symbol](left, right)
    if isinstance(index, Variable):
        if index.name not in variables:
            raise Error(f"The variable {index.name!r} is not defined here.")
        return variables[index.name]
    return index


def variables_of(index: Index) -> set[str]:
    if isinstance(index, Operation):
        return variables_of(index.left) | variables_of(index.right)
    return {index.name} if isinstance(index, Variable) else set()


def bounds(index: Index, known: Mapping[str, tuple[int, int]]) -> tuple[int, int]:
    """A lowest and a highest value, from those of its variables. They need not be reached."""
    if isinstance(index, Variable):
        return known.get(index.name, (0, 0))
    if not isinstance(index, Operation):
        assert isinstance(index, int)
        return index, index
    left, right = bounds(index.left, known), bounds(index.right, known)
    if index.symbol == "entry":
        return left
    if index.symbol == "%":
        return 0, right[1] - 1
    apply = min if index.symbol == "min" else _OPERATORS[index.symbol]
    corners = [apply(a, b) for a in left for b in right]
    return min(corners), max(corners)


def maximum(left: Index, right: Index) -> Index:
    return left + right - combine("min", left, right)


def substituted(index: Index, values: Mapping[str, Index]) -> Index:
    """With other expressions in the place of some variables."""
    if isinstance(index, Operation):
        left, right = substituted(index.left, values), substituted(index.right, values)
        return combine(index.symbol, left, right)
    return values.get(index.name, index) if isinstance(index, Variable) else index


def ceil_div(numerator: Ints, denominator: Ints) -> Ints:
    return -(-numerator // denominator)


def round_up(value: Ints, multiple: Ints) -> Ints:
    return ceil_div(value, multiple) * multiple


def greatest(values: Ints) -> int:
    """On small arrays, `argmax` takes a third of the time of `max`."""
    return values if isinstance(values, int) else int(values.flat[values.argmax()])


def least(values: Ints) -> int:
    return values if isinstance(values, int) else int(values.flat[values.argmin()])


def larger(a: Ints, b: Ints) -> Ints:
    """numpy takes far longer than Python for two plain numbers."""
    return np.maximum(a, b) if isinstance(a, np.ndarray) or isinstance(b, np.ndarray) else max(a, b)


def smaller(a: Ints, b: Ints) -> Ints:
    return np.minimum(a, b) if isinstance(a, np.ndarray) or isinstance(b, np.ndarray) else min(a, b)
