"""A kernel as a table of native calls, cluster after cluster."""

import threading

import numpy as np

from mlu_sim.execution.calls import tabulate
from mlu_sim.execution.forwarding import forward
from mlu_sim.execution.lowering import lower
from mlu_sim.execution.memories import Memories
from mlu_sim.execution.native.jit import driver
from mlu_sim.isa import tiles_of
from mlu_sim.isa.index import greatest
from mlu_sim.trace import Trace

# Python notices Ctrl-C only between native calls, so each is kept to milliseconds.
_ELEMENTS_AT_ONCE = 1 << 23


class HostKernel:
    """The cores of a cluster take each step together, which is an order that the waits allow."""

    def __init__(self, trace: Trace, memories: Memories) -> None:
        self.layer = trace.kernel.layer
        self.elements = 0
        forwarding = forward(trace)
        none = np.zeros(0, np.int64)
        filled = 0
        tables = [none]
        starts = [none]
        steps = [none]
        cores = [none]
        for site in (site for site in trace.work if site not in forwarding.skipped):
            first_steps, site_cores = site.scope.instances
            for call in lower(site, forwarding, memories):
                call = call._replace(wanted=call.wanted & trace.performed(site))
                rows, chosen = tabulate(call, len(site_cores))
                tables.append(rows.ravel())
                starts.append(filled + np.arange(len(rows)) * rows.shape[1])
                steps.append(first_steps[chosen] + site.position)
                cores.append(site_cores[chosen])
                filled += rows.size
            for tile in tiles_of(site.work):
                start, end = site.scope.span(tile)
                self.elements += len(site_cores) * greatest(end - start) // tile.dtype.itemsize
        core = np.concatenate(cores)
        cluster = core // trace.chip.cores_per_cluster
        order = np.lexsort((core, np.concatenate(steps), cluster))
        self._table = np.concatenate(tables)
        self._order = np.concatenate(starts)[order]
        self._edges = [*np.unique(cluster[order], return_index=True)[1].tolist(), len(order)]
        self._addresses = self._table.ctypes.data, self._order.ctypes.data
        self.clusters = len(self._edges) - 1
        self.bytes = self._table.nbytes + self._order.nbytes
        self._calls_at_once = max(len(order) * _ELEMENTS_AT_ONCE // max(self.elements, 1), 1)

    def run(
        self, first: int, stop: int, memories: int, abandoned: threading.Event | None = None
    ) -> None:
        """Run some of the clusters. `memories` is the address of a table of addresses."""
        table, order = self._addresses
        end = self._edges[stop]
        for start in range(self._edges[first], end, self._calls_at_once):
            if abandoned and abandoned.is_set():
                return
            count = min(self._calls_at_once, end - start)
            driver()(table, order + start * self._order.itemsize, count, memories)
