"""Constants that stand for several, of one type and shape."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import Array, DType, Shape


class Varying(Constant):
    """All that is done to it is done to each member, once that is needed."""

    def __init__(self, make: Callable[[int], Constant]) -> None:
        first = make(0)
        super().__init__(first.dtype, first.shape, np.zeros(0))
        self._make = make
        self._members = {0: first}

    def _member(self, number: int) -> Constant:
        if number not in self._members:
            self._members[number] = self._make(number)
        return self._members[number]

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


class Dealt(Varying):
    """It has a member for each card."""

    def __init__(self, cards: int, make: Callable[[int], Constant]) -> None:
        super().__init__(make)
        self.cards = cards

    @staticmethod
    def along_first_axis(parts: Array) -> Constant:
        def make() -> Constant:
            return Dealt(len(parts), lambda card: Constant.of(parts[card, ...]))

        return Constant.made(("dealt", Constant.of(parts)), make)

    def array(self) -> Array:
        raise AssertionError("All cards run one program, so it cannot depend on these values.")

    def on_card(self, card: int) -> Constant:
        return self._member(card)

    def each(self, step: Hashable, change: Callable[[Constant], Constant]) -> Constant:
        def make() -> Constant:
            return Dealt(self.cards, lambda card: change(self.on_card(card)))

        return Constant.made((self, step), make)
