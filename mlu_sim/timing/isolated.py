"""Times one well-formed kernel by itself, for a scheduler that has to choose."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlu_sim import isa
from mlu_sim.isa.operands import DRAM, SCRATCH_MEMORIES
from mlu_sim.timing.prices import Prices
from mlu_sim.timing.streams import ORIGIN, played
from mlu_sim.trace import Trace

_LONG_PAUSE = 1 << 40


class Loading(NamedTuple):
    """Cycles of the two things that a load from DRAM needs."""

    dram: float
    queue: float  # the load queue of a core


class HeadStart(NamedTuple):
    """A kernel that has had all the time it wants ahead of its barriers."""

    cycles: int
    cycles_without: int  # the head start
    early: Loading  # what it took before them
    late: Loading  # and after them


class IsolatedTiming:
    def __init__(self, trace: Trace) -> None:
        self._prices = Prices(trace, trace.chip)

    @cached_property
    def cycles(self) -> int:
        """On an idle chip."""
        return played(self._prices, None, None).cycles

    @cached_property
    def with_head_start(self) -> HeadStart:
        """If its barriers take very long."""
        prices = self._prices
        trace = prices.trace
        outcome = played(prices, None, None, barrier_cycles=_LONG_PAUSE, with_starts=True)
        waited = _LONG_PAUSE - trace.chip.barrier_cycles
        priced = prices.priced
        starts, ends = (
            times.reshape(prices.shape)[priced] - (ORIGIN + waited)
            for times in (outcome.starts, outcome.ends)
        )
        dram = prices.service * (prices.channel[priced, None] == SCRATCH_MEMORIES.index(DRAM))
        loads = (trace.queues[priced, None] == isa.QUEUES.index("load")) & (prices.busy > 0)
        released = np.max(ends - prices.latency[priced, None], where=loads, initial=0)
        early = Loading(int(dram[starts < 0].sum()), int(dram[loads & (starts < 0)].sum()))
        late = Loading(int(dram[starts >= 0].sum()), int(released))
        return HeadStart(outcome.cycles - waited, self.cycles, early, late)
