"""Which part of a tensor each card holds."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np

from mlu_bridges.graph.constants import Constant
from mlu_bridges.graph.reshaping import runs_of_axes
from mlu_bridges.graph.varying import Dealt
from mlu_sim.dtypes import Array, Shape
from mlu_sim.isa.index import ceil_div


def evenly(size: int, cards: int, unit: int = 1) -> Array:
    """Picks of whole units. If the cards cannot have as many each, the last ones overlap."""
    each = ceil_div(size // unit, cards) * unit
    starts = np.minimum(np.arange(cards) * each, size - each)
    return np.asarray(starts[:, None] + np.arange(each))


class Split:
    """Along some axes it has `picks`: for each card, as many rising positions. Cards may overlap.

    Without any, every card has the whole tensor, and the split is false.
    """

    def __init__(self, shape: Shape, picks: Mapping[int, Array] = {}) -> None:
        self.shape = shape
        self.picks = {
            axis: picks[axis] for axis in sorted(picks) if picks[axis].shape[1] < shape[axis]
        }

    @cached_property
    def _key(self) -> Hashable:
        return self.shape, *((a, own.shape, own.tobytes()) for a, own in self.picks.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Split) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __bool__(self) -> bool:
        return bool(self.picks)

    @property
    def cards(self) -> int:
        return len(next(iter(self.picks.values())))

    @property
    def local_shape(self) -> Shape:
        sizes = dict(enumerate(self.shape)) | {a: own.shape[1] for a, own in self.picks.items()}
        return tuple(sizes.values())

    def flat(self, axes: Sequence[int]) -> Array:
        """The picks along these axes, when they are read as one."""
        flat = np.zeros((self.cards, 1), np.int64)
        for axis in axes:
            own = self.picks.get(axis, np.arange(self.shape[axis])[None])
            flat = (flat[:, :, None] * self.shape[axis] + own[:, None]).reshape(self.cards, -1)
        return flat

    @property
    def is_complete(self) -> bool:
        """Whether some card holds each element."""
        size = math.prod(self.shape[axis] for axis in self.picks)
        return len(np.unique(self.flat(list(self.picks)))) == size

    @property
    def firsts(self) -> Array:
        """For each card, whether no earlier one holds the element. It broadcasts to their parts."""
        flat = self.flat(list(self.picks))
        is_first = np.zeros(flat.size, bool)
        is_first[np.unique(flat, return_index=True)[1]] = True
        sizes = (size if axis in self.picks else 1 for axis, size in enumerate(self.local_shape))
        return is_first.reshape(self.cards, *sizes)

    def union(self, other: Split) -> Split:
        """One in which each card holds at least what it does in either."""
        picks: dict[int, Array] = {}
        for axis in self.picks.keys() & other.picks.keys():
            both = _distinct(np.c_[self.picks[axis], other.picks[axis]])
            picks |= {} if both is None else {axis: both}
        return Split(self.shape, picks)

    def reshaped(self, shape: Shape) -> Split | None:
        """None if a card's elements do not form a box in that shape."""
        picks = {}
        for old, new in runs_of_axes(self.shape, shape):
            if self.picks.keys().isdisjoint(old):
                continue
            flat, sizes = self.flat(old), [shape[axis] for axis in new]
            for axis, places in zip(new, np.unravel_index(flat, sizes), strict=True):
                own = _distinct(places)
                if own is None:
                    return None
                picks[axis] = own
            if math.prod(picks[axis].shape[1] for axis in new) != flat.shape[1]:
                return None
        return Split(shape, picks)

    def _index(self, card: int) -> tuple[Array | slice, ...]:
        """With slices where that can be, so that a part is a view."""
        along = [self.picks[a][card] if a in self.picks else None for a in range(len(self.shape))]
        if all(own is None or own[-1] - own[0] < len(own) for own in along):
            return tuple(
                slice(None) if own is None else slice(own[0], own[-1] + 1) for own in along
            )
        sizes = zip(along, self.shape, strict=True)
        return np.ix_(*(np.arange(size) if own is None else own for own, size in sizes))

    def dealt(self, whole: Array) -> Array:
        """The parts, along a new first axis."""
        return np.stack([whole[self._index(card)] for card in range(self.cards)])

    def join(self, parts: Array, whole: Array) -> None:
        for card, part in enumerate(parts):
            whole[self._index(card)] = part

    def of_constant(self, constant: Constant) -> Constant:
        def dealt(whole: Constant) -> Constant:
            def part(card: int) -> Constant:
                def read() -> Array:
                    return whole.array()[self._index(card)]

                return Constant.deferred(whole.dtype, self.local_shape, read)

            return Constant.made((whole, "dealt", self), lambda: Dealt(self.cards, part))

        return constant.each(self, dealt) if constant.turns else dealt(constant)


def _distinct(places: Array) -> Array | None:
    """Those of each card in order, unless the cards have different numbers of them."""
    ordered = np.sort(places, axis=1)
    is_new = np.diff(ordered, prepend=-1) > 0
    counts = is_new.sum(1)
    return ordered[is_new].reshape(len(places), -1) if (counts == counts[0]).all() else None
