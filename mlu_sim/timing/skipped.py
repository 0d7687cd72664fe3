"""The cycles of the iterations that an abridged kernel leaves out."""

import numpy as np

from mlu_sim import isa
from mlu_sim.dtypes import Array
from mlu_sim.timing.prices import Prices

_COMPUTE, _LOAD = map(isa.QUEUES.index, ("compute", "load"))


def skipped_cycles(prices: Prices, ends: Array, origin: int) -> int:
    """Each takes as long as the kept one that stands for it, on the queue that does the work.

    No queue and no channel can do its part of them in less than its own busy time.
    """
    queues, left_out, priced = prices.trace.queues, prices.left_out, prices.priced
    working = queues == (_COMPUTE if _COMPUTE in queues else _LOAD)
    times = np.maximum(ends.reshape(prices.shape)[working], origin)
    by_core = (np.diff(times, axis=0, prepend=origin) * left_out[working]).sum(0)
    busy, service = prices.busy * left_out[priced], prices.service * left_out[priced]
    by_queue = (busy[queues[priced] == queue].sum(0).max() for queue in range(len(isa.QUEUES)))
    by_channel = np.bincount(prices.channel[priced], service.sum(1))
    return int(max(by_core.max(), *by_queue, *by_channel))
