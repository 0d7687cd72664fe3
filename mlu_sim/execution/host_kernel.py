"""A kernel as phases of native calls."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mlu_sim.execution.lowering import lower
from mlu_sim.execution.products.joining import joined_phases
from mlu_sim.execution.reductions.from_products import as_reductions
from mlu_sim.execution.reductions.joining import joined_reduction
from mlu_sim.execution.tables.calls import tabulate
from mlu_sim.execution.tables.forwarding import Forwarding, forward
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.execution.tables.phases import Phase, PlacedCalls
from mlu_sim.isa.index import greatest
from mlu_sim.isa.operands import SRAM
from mlu_sim.trace import Site, Trace

_ENOUGH_SHARES = 4


def phases_of(trace: Trace, memories: Memories) -> list[Phase]:
    layer, sites = trace.kernel.layer, as_reductions(trace.work)
    if joined := joined_phases(sites, layer, memories):
        return joined
    forwarding = forward(sites)
    sites = [site for site in sites if site not in forwarding.skipped]
    placed = joined_reduction(sites, forwarding, memories)
    placed = placed or list(_step_by_step(trace, sites, forwarding, memories))
    return [Phase(layer, placed, sum(map(_elements, sites)))]


def _step_by_step(
    trace: Trace, sites: Sequence[Site], forwarding: Forwarding, memories: Memories
) -> Iterator[PlacedCalls]:
    """A share is a cluster, or a core if clusters are few and their cores have nothing in common.

    The cores of a share take each step together, which is an order that the waits allow.
    """
    share_cores = _cores_in_a_share(trace, sites)
    for site in sites:
        first_steps, site_cores = site.scope.instances
        for call in lower(site, forwarding, memories):
            wanted = call.wanted & trace.performed(site)
            rows, chosen = tabulate(call._replace(wanted=wanted), len(site_cores))
            steps, cores = first_steps[chosen] + site.position, site_cores[chosen]
            if call.prepares and len(rows):
                turns = np.column_stack([rows, steps, cores // share_cores])
                new = np.r_[True, (turns[1:] != turns[:-1]).any(1) | (np.diff(cores) != 1)]
                rows, steps, cores = rows[new], steps[new], cores[new]
            yield PlacedCalls(call, rows, cores // share_cores, steps * trace.kernel.cores + cores)


def _elements(site: Site) -> int:
    most = sum(greatest(use.end - use.start) // use.tile.dtype.itemsize for use in site.uses)
    return len(site.scope.instances[1]) * most


def _cores_in_a_share(trace: Trace, sites: Iterable[Site]) -> int:
    size = trace.chip.cores_per_cluster
    written = filter(None, (site.written for site in sites))
    apart = all(tile.memory != SRAM for tile in written)
    return 1 if apart and trace.kernel.cores < _ENOUGH_SHARES * size else size
