"""The table of a batch's call: its rows, sorted by the terms that they need.

A window at the edge of a small image lies largely in the padding: at 7 x 7, nearly a fifth of all
terms do. Zeros add nothing to a sum, provided that the filter is finite.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.execution.native.product import LANE_BYTES, lane_bytes
from mlu_sim.execution.products.joined_sums import JoinedSums, Terms
from mlu_sim.execution.products.offset_tables import Band, Steps, offsets_along, product_table
from mlu_sim.execution.products.outlet import Outlet
from mlu_sim.execution.tables.calls import side_by_side
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.rows import distinct_rows

_WORTH_SKIPPING = 0.1  # of the elements of x
_LEAST_ROWS = 4  # fewer take as long, since each sum waits for its own last term


class _Member(NamedTuple):
    """A chain's rows."""

    starts: tuple[int, ...]  # in x, out and the extras, from those of its batch
    extents: tuple[int, ...]


class _Kind(NamedTuple):
    rows: list[int]
    taps: int  # a bit for each that they need

    @property
    def cost(self) -> int:
        return max(len(self.rows), _LEAST_ROWS) * self.taps.bit_count()

    def joined(self, other: "_Kind") -> "_Kind":
        return _Kind(self.rows + other.rows, self.taps | other.taps)


class BatchTables:
    """Makes one for all the batches that lie alike."""

    def __init__(self, sums: JoinedSums, outlet: Outlet, memories: Memories) -> None:
        """The outlet has an instance for each chain."""
        self.made: list[Array] = []
        self._numbers: dict[tuple[tuple[_Member, ...], int, bytes], int] = {}
        self._sums, self._outlet = sums, outlet
        self._starts = side_by_side([sums.rows.starts, *(own.offset for own in outlet.operands)])
        axes = range(len(sums.rows.strides))
        self._strides = [sums.rows.strides, *(list(map(own.step, axes)) for own in outlet.operands)]
        w_step = sums.filters.panel_width * lane_bytes(sums.filters.layout.dtype)
        self._steps = Steps(LANE_BYTES, w_step)
        self._runs = _runs_of(sums.terms, w_step)
        self._tap_starts = sums.terms.x[np.unique(sums.terms.taps, return_index=True)[1]]
        self._padded = sums.copy if _has_blanks_to_skip(sums, memories) else None
        self._band = functools.cache(self._whole_band)
        self._offsets = functools.cache(self._offsets_within)

    def number_for(self, batch: Sequence[int], columns: int) -> int:
        sums, first = self._sums, self._starts[batch[0]]
        starts, extents = (self._starts[batch] - first).tolist(), sums.rows.extents[batch].tolist()
        members = tuple(map(_Member, map(tuple, starts), map(tuple, extents)))
        whole = self._band(members)
        is_blank = np.zeros(0, bool)
        if self._padded:
            is_blank = self._padded.is_padding(first[0] + whole.rows[:, :1] + self._tap_starts)
        number = self._numbers.setdefault((members, columns, is_blank.tobytes()), len(self.made))
        if number == len(self.made):
            bands = [whole]
            if is_blank.any():
                bands = _without_blanks(whole, sums.terms, is_blank, self._steps.w)
            self.made.append(product_table(bands, self._steps, sums.filters, columns, self._outlet))
        return number

    def _whole_band(self, members: Sequence[_Member]) -> Band:
        rows = [self._offsets(extents) + starts for starts, extents in members]
        return Band(np.concatenate(rows), self._runs)

    def _offsets_within(self, extents: Sequence[int]) -> Array:
        return side_by_side([offsets_along(extents, strides) for strides in self._strides])


def _has_blanks_to_skip(sums: JoinedSums, memories: Memories) -> bool:
    if sums.copy is None or sums.copy.blank_share < _WORTH_SKIPPING:
        return False
    filters = sums.filters.layout
    return bool(np.isfinite(memories.constants[filters.memory].view(filters.dtype)).all())


def _runs_of(terms: Terms, w_step: int) -> Array:
    """The stretches in which both x and w are read in even steps."""
    starts_anew = np.ones(len(terms.x), bool)
    starts_anew[1:] = (np.diff(terms.x) != LANE_BYTES) | (np.diff(terms.w) != w_step)
    firsts = np.flatnonzero(starts_anew)
    return side_by_side([terms.x[firsts], terms.w[firsts], np.diff(firsts, append=len(terms.x))])


def _without_blanks(whole: Band, terms: Terms, is_blank: Array, w_step: int) -> list[Band]:
    """`is_blank` is by row, then by tap."""
    firsts, which = distinct_rows(np.packbits(is_blank, axis=1))
    kinds = [
        _Kind(np.flatnonzero(which == number).tolist(), _bits(~is_blank[first]))
        for number, first in enumerate(firsts)
    ]
    bands = []
    for kind in _merged(kinds):
        rows = sorted(kind.rows)
        needed = ~np.logical_and.reduce(is_blank[rows])[terms.taps]
        runs = _runs_of(Terms(*(values[needed] for values in terms)), w_step)
        bands.append(Band(whole.rows[rows], runs))
    return bands


def _bits(flags: Array) -> int:
    return int.from_bytes(np.packbits(flags).tobytes(), "big")


def _merged(kinds: list[_Kind]) -> list[_Kind]:
    """A kind with too few rows joins the one where it costs least, if that is less than alone."""
    left = sorted(kinds, key=lambda kind: -len(kind.rows))
    settled: list[_Kind] = []
    while left:
        kind = left.pop()
        extras = [kind.joined(other).cost - other.cost for other in left]
        if len(kind.rows) < _LEAST_ROWS and extras and min(extras) < kind.cost:
            best = extras.index(min(extras))
            left[best] = left[best].joined(kind)
        else:
            settled.append(kind)
    return settled
