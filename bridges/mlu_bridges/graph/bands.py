"""Which keys each query of an attention sees, where that follows from their places alone."""

import functools
from typing import NamedTuple

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.formula import Term


class Band(NamedTuple):
    """Query i sees the keys from i - behind to i + ahead. None leaves that side open."""

    ahead: int | None = None
    behind: int | None = None

    def holds(self, key: Term, query: Term) -> Term:
        sides = []
        if self.ahead is not None:
            sides.append(key <= (query + self.ahead if self.ahead else query))
        if self.behind is not None:
            sides.append(key >= query - self.behind)
        return functools.reduce(Term.__and__, sides)

    def seen(self, queries: int, keys: int) -> Array:
        """How many keys each query sees."""
        places = np.arange(queries)
        stops = places + (keys if self.ahead is None else self.ahead + 1)
        starts = places - (queries if self.behind is None else self.behind)
        return np.asarray(stops.clip(0, keys) - starts.clip(0, keys)).clip(0)

    def within(self, queries: int, keys: int) -> "Band":
        """Without a side that hides nothing."""
        return Band(
            None if self.ahead is None or self.ahead >= keys - 1 else self.ahead,
            None if self.behind is None or self.behind >= queries - 1 else self.behind,
        )

    @property
    def is_open(self) -> bool:
        return self == Band()
