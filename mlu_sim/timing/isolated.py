"""Times one well-formed kernel by itself, for a scheduler that has to choose."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlu_sim import isa
from mlu_sim.isa.operands import DRAM, SCRATCH_MEMORIES
from mlu_sim.timing.prices import Prices
from mlu_sim.timing.queues import play
from mlu_sim.timing.streams import stream_of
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
        self._trace = trace
        self._prices = {trace: Prices(trace, trace.chip)}

    @cached_property
    def cycles(self) -> int:
        """On an idle chip."""
        _, _, (end,) = play(stream_of([self._trace], self._prices), self._trace.chip.clusters)
        return int(end)

    @cached_property
    def with_head_start(self) -> HeadStart:
        """As the second of two runs, between which the barriers take very long."""
        trace, prices = self._trace, self._prices[self._trace]
        stream = stream_of([trace, trace], self._prices)._replace(barrier_cycles=_LONG_PAUSE)
        *times, (first_end, second_end) = play(stream, trace.chip.clusters)
        origin = first_end + _LONG_PAUSE - trace.chip.barrier_cycles
        starts, ends = (
            own[prices.busy.size :].reshape(prices.busy.shape) - origin for own in times
        )
        dram = prices.service * (prices.channel == SCRATCH_MEMORIES.index(DRAM))[:, None]
        loads = (trace.queues == isa.QUEUES.index("load"))[:, None] & (prices.busy > 0)
        released = np.max(ends - prices.latency[:, None], where=loads, initial=0)
        early = Loading(int(dram[starts < 0].sum()), int(dram[loads & (starts < 0)].sum()))
        late = Loading(int(dram[starts >= 0].sum()), int(released))
        return HeadStart(int(second_end - origin), self.cycles, early, late)
