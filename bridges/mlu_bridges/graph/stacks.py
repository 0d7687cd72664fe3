"""A constant that has other values in each turn of a block, as the weights of layers do."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlu_bridges.graph.constants import Constant, Narrow
from mlu_sim.dtypes import Array, DType, Shape


class NotRepeatable(Exception):
    """The turns of a block cannot share one body, so they have to be written out."""


class Stacked(Constant):
    """All that is done to it is done to each member, once that is needed."""

    def __init__(self, turns: int, make: Callable[[int], Constant]) -> None:
        first = make(0)
        if first.quantized:  # the scales of each turn would become numbers in the one body
            raise NotRepeatable
        super().__init__(first.dtype, first.shape, np.zeros(0))
        self.turns = turns
        self._make = make
        self._members = {0: first}

    def array(self) -> Array:
        raise NotRepeatable

    def in_turn(self, turn: int) -> Constant:
        if turn not in self._members:
            self._members[turn] = self._make(turn)
        return self._members[turn]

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

    def derived(
        self, step: Hashable, dtype: DType, shape: Shape, compute: Callable[[Array], Array]
    ) -> Constant:
        return self.each(step, lambda member: member.derived(step, dtype, shape, compute))

    def transposed(self, order: Shape) -> Constant:
        return self.each(("transposed", order), lambda member: member.transposed(order))

    def reshaped(self, shape: Shape) -> Constant:
        return self.each(("reshaped", shape), lambda member: member.reshaped(shape))

    def laid_out(self, order: Shape) -> Constant:
        return self.each(("laid out", order), lambda member: member.laid_out(order))

    def dequantized(self, scale: Array, zero: Array, dtype: DType) -> Constant:
        raise NotRepeatable


def stack_of(members: Sequence[Constant]) -> Constant:
    """They have one type and shape, and are stored alike."""
    if len(set(members)) == 1:
        return members[0]
    return Constant.made(("stack", *members), lambda: Stacked(len(members), members.__getitem__))
