"""Tables of native calls, in shares that threads can take in any order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.execution.tables.calls import NativeCall
from mlu_sim.isa.index import ceil_div

# Below this many elements, fetching them from another thread's cache takes longer than the work.
_WORTH_SHARING = 30_000


class PlacedCalls(NamedTuple):
    """A call's rows, each with its share and its turn within that."""

    call: NativeCall
    rows: Array
    shares: Array
    turns: Array


class Phase:
    """Work that may start when all of the phase before is done."""

    def __init__(self, layer: str, placed: Sequence[PlacedCalls], elements: int) -> None:
        self.layer = layer
        self.elements = elements
        self._table = _joined([own.rows.ravel() for own in placed])
        shares = _joined([own.shares for own in placed])
        order = np.lexsort((_joined([own.turns for own in placed]), shares))
        widths = _joined([np.full(len(own.rows), own.rows.shape[1]) for own in placed])
        starts = (np.cumsum(widths) - widths)[order]
        streamed = _joined([np.full(len(own.rows), own.call.streamed or 0) for own in placed])
        self._look_ahead(starts, streamed[order])
        self.rows = self._table.ctypes.data + starts * self._table.itemsize
        firsts = np.unique(shares[order], return_index=True)[1]
        self.edges = np.r_[firsts if elements > _WORTH_SHARING else firsts[:1], len(order)]
        self.shares = len(self.edges) - 1
        self.cost = ceil_div(elements, max(len(order), 1))  # of a call
        self.bytes = self._table.nbytes + self.rows.nbytes

    def _look_ahead(self, starts: Array, streamed: Array) -> None:
        """Tell each call that streams an operand where that of the next one lies."""
        pointers = (starts + streamed)[streamed > 0]
        for word in range(2):
            self._table[pointers[:-1] + 2 + word] = self._table[pointers[1:] + word]


def _joined(parts: Sequence[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.int64), *parts])
