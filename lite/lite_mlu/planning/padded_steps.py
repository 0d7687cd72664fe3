"""Spares a decoder a build for each token, by padding its cache to one of a few lengths.

The mask hides the padding. That comes first, unless the model finds its place by counting the mask,
as those with GroupQueryAttention do. One step is run both ways to see that this is right.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from lite_mlu.network.decoder import IDS, MASK, TOKEN_AXIS, Decoder
from mlu_sim.dtypes import FLOAT32, Array
from mlu_sim.errors import Error
from mlu_sim.isa.index import round_up

Arrays: TypeAlias = dict[str, Array]
_LEAST_GROWTH = 64  # tokens; later an eighth of the length


class _Step(NamedTuple):
    feeds: Arrays
    outputs: Arrays


def agree(exact: Mapping[str, Array], padded: Mapping[str, Array]) -> bool:
    """As closely as two orders of summing do. The least precise type among them decides."""
    tolerance = 1e-3 if all(own.dtype.itemsize >= 4 for own in exact.values()) else 5e-2
    for name, own in exact.items():
        got, want = (np.asarray(values).astype(FLOAT32) for values in (padded[name], own))
        if got.shape != want.shape:
            return False
        if not np.abs(got - want).max(initial=0) <= tolerance * np.abs(want).max(initial=0):
            return False
    return True


class PaddedSteps:
    """The first length is run as it is. Padding starts once the cache is seen to grow."""

    def __init__(self, decoder: Decoder, run: Callable[[Arrays], Arrays]) -> None:
        self._decoder = decoder
        self._run = run
        self._first: _Step | None = None
        self._is_safe: bool | None = None

    def padding_for(self, feeds: Arrays) -> int | None:
        """In tokens, or None if the step is to be run as it is."""
        past, first = self._past_of(feeds), self._first
        if past and first and self._is_safe is None and past == self._past_of(first.feeds) + 1:
            self._is_safe = self._passes(first, self._capacity(past))
            self._first = None
        return self._capacity(past) - past if past and self._is_safe else None

    def note(self, feeds: Arrays, outputs: Arrays) -> None:
        """Of a step that was run as it is."""
        if self._is_safe is None and self._past_of(feeds):
            copies = (
                {name: np.array(own) for name, own in each.items()} for each in (feeds, outputs)
            )
            self._first = _Step(*copies)

    def padded(self, feeds: Arrays, count: int) -> Arrays:
        padded = dict(feeds)
        for name, axis in {MASK: 1, **dict.fromkeys(self._decoder.cache, TOKEN_AXIS)}.items():
            own = feeds[name]
            zeros = np.zeros((*own.shape[:axis], count, *own.shape[axis + 1 :]), own.dtype)
            parts = [zeros, own] if self._decoder.takes_positions else [own, zeros]
            padded[name] = np.concatenate(parts, axis)
        return padded

    def trimmed(self, outputs: Arrays, count: int) -> Arrays:
        presents = self._decoder.cache.values()
        real = slice(count, None) if self._decoder.takes_positions else slice(-count or None)
        return outputs | {name: outputs[name][:, :, real].copy() for name in presents}

    def _past_of(self, feeds: Arrays) -> int:
        """0 unless it is a step of one token."""
        lengths = {feeds[name].shape[TOKEN_AXIS] + 1 for name in self._decoder.cache}
        is_step = feeds[IDS].shape[1:] == (1,) and {feeds[MASK].shape[1:]} == {
            (n,) for n in lengths
        }
        return lengths.pop() - 1 if is_step else 0

    @staticmethod
    def _capacity(past: int) -> int:
        growth = max(_LEAST_GROWTH, 1 << max(past.bit_length() - 4, 0))
        return int(round_up(past + 1, growth)) - 1

    def _passes(self, step: _Step, capacity: int) -> bool:
        count = capacity - self._past_of(step.feeds)
        try:
            return agree(
                step.outputs, self.trimmed(self._run(self.padded(step.feeds, count)), count)
            )
        except Error:
            return False
