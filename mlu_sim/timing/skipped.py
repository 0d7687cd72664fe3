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
    assert prices.left_out is not None
    queues, left_out = prices.trace.queues, prices.left_out
    working = queues == (_COMPUTE if _COMPUTE in queues else _LOAD)
    times = np.maximum(ends.reshape(left_out.shape)[working], origin)
    by_core = (np.diff(times, axis=0, prepend=origin) * left_out[working]).sum(0)
    service = np.einsum("sc,sc->s", prices.service, left_out)
    in_queues = (queues == queue for queue in range(len(isa.QUEUES)))
    by_queue = (np.einsum("sc,sc->c", prices.busy[own], left_out[own]).max() for own in in_queues)
    return int(max(by_core.max(), *by_queue, np.bincount(prices.channel, service).max()))
