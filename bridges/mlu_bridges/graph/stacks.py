"""A constant that has other values in each turn of a block, as the weights of layers do."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from mlu_bridges.graph.constants import Constant, Narrow
from mlu_bridges.graph.varying import Varying
from mlu_sim.dtypes import Array, DType


class NotRepeatable(Exception):
    """The turns of a block cannot share one body, so they have to be written out."""


class Stacked(Varying):
    def __init__(self, turns: int, make: Callable[[int], Constant]) -> None:
        super().__init__(make)
        first = self.in_turn(0)
        if first.quantized:  # the scales of each turn would become numbers in the one body
            raise NotRepeatable
        self.turns, self.cards = turns, first.cards

    def array(self) -> Array:
        raise NotRepeatable

    def in_turn(self, turn: int) -> Constant:
        return self._member(turn)

    def by_turn(self, recipe: Hashable, make: Callable[[int], Constant]) -> Constant:
        return Constant.made(recipe, lambda: Stacked(self.turns, make))

    @property
    def narrow(self) -> Narrow | None:
        first = self.in_turn(0).narrow
        if first is None:
            return None

        def part_by_turn(name: str) -> Constant:
            return self.each(("narrow", name), lambda member: getattr(member.narrow, name))

        names = (name for name, part in vars(first).items() if isinstance(part, Constant))
        parts: dict[str, Any] = {name: part_by_turn(name) for name in names}
        return replace(first, **parts)

    def dequantized(self, scale: Array, zero: Array, dtype: DType) -> Constant:
        raise NotRepeatable


def stack_of(members: Sequence[Constant]) -> Constant:
    """They have one type and shape, and are stored alike."""
    if len(set(members)) == 1:
        return members[0]
    return Constant.made(("stack", *members), lambda: Stacked(len(members), members.__getitem__))


def in_turns(stack: Constant, turns: range) -> Constant:
    """A shorter stack."""

    def make() -> Constant:
        return Stacked(len(turns), lambda turn: stack.in_turn(turns[turn]))

    return Constant.made((stack, turns), make)
