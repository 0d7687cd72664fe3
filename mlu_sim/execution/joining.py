"""Joins the products of a kernel's tiles into few large calls.

A chip's tiles are small for the host: their sums are short and their rows few. So a chain's
products become one long sum, and a gang of chains with the same filter becomes one call. Each
address is still that of an instruction, and a kernel of any other form runs step by step.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from mlu_sim.execution.calls import (
    Pointer,
    Strided,
    loop_call,
    tabulate,
    values_at,
)
from mlu_sim.execution.chains import Links, chains_in
from mlu_sim.execution.forwarding import Forwarding, forward
from mlu_sim.execution.gang_tables import GangTables
from mlu_sim.execution.joined_sums import JoinedSums, joined_sums
from mlu_sim.execution.memories import Memories, Workspace
from mlu_sim.execution.native.code import LANES
from mlu_sim.execution.phases import Phase, PlacedCalls
from mlu_sim.execution.product_tables import (
    product_call,
    stored,
)
from mlu_sim.isa import Product
from mlu_sim.isa.index import ceil_div, greatest, round_up
from mlu_sim.trace import Trace

_ROWS_IN_A_GANG = 128
_TERMS_TO_AN_ELEMENT = 32  # the host multiplies so many in the time that it moves one


def joined_phases(trace: Trace, memories: Memories) -> list[Phase] | None:
    if not any(isinstance(site.work, Product) for site in trace.work):
        return None
    forwarding = forward(trace, through_padding=True)
    chains = chains_in([site for site in trace.work if site not in forwarding.skipped], forwarding)
    sums = joined_sums(chains, forwarding, memories) if chains else None
    if chains is None or sums is None:
        return None
    site, work, _, _ = chains.last
    shape = site.scope.values(work.out.shape)
    columns = greatest(shape[-1])
    gangs = _gangs(sums, columns)
    # A gang leaves its sums in the workspace, where each of its chains has a seat.
    seats = max(map(len, gangs))
    room = [seats, *map(greatest, shape[:-1]), round_up(columns, LANES)]
    seating = Workspace(memories).take(work.sum_type, [seats, *shape], room)
    placed = [
        _products(sums, gangs, seating, chains.last, memories),
        _epilogues(sums, gangs, seating, chains.last, forwarding, memories),
    ]
    results = int(sums.rows.extents.prod(1).sum()) * columns
    layer = trace.kernel.layer
    phase = Phase(layer, placed, results * (1 + len(sums.terms.x) // _TERMS_TO_AN_ELEMENT))
    if sums.copy is None:
        return [phase]
    return [Phase(layer, sums.copy.calls(memories), sums.copy.elements), phase]


def _gangs(sums: JoinedSums, columns: int) -> list[list[int]]:
    """Chains that have one filter, and are neighbours in x."""
    starts = sums.rows.starts
    rows = sums.rows.extents.prod(1)
    filters = np.broadcast_to(sums.filters.layout.offset, len(starts))
    order = np.lexsort((starts, filters))
    by_filter = np.split(order, np.flatnonzero(np.diff(filters[order])) + 1)
    most = max(_ROWS_IN_A_GANG // int(rows.max()), 1)
    gangs = []
    for chains in map(np.ndarray.tolist, by_filter):
        count = ceil_div(len(chains), most)
        edges = (number * len(chains) // count for number in range(count + 1))
        gangs += [chains[first:end] for first, end in itertools.pairwise(edges)]
    # The larger of x and w is gone through once, and the smaller stays in the cache.
    x_is_larger = rows[by_filter[0]].sum() > columns * len(by_filter)
    return sorted(gangs, key=lambda gang: starts[gang[0]]) if x_is_larger else gangs


def _products(
    sums: JoinedSums, gangs: Sequence[list[int]], seating: Strided, last: Links, memories: Memories
) -> PlacedCalls:
    rows = sums.rows
    tables = GangTables(sums, seating, memories)
    which = np.array(list(map(tables.number_for, gangs)))
    leaders = np.array([gang[0] for gang in gangs])
    filters = sums.filters.layout
    call = product_call(
        Pointer(rows.memory, rows.starts[leaders]),
        sums.filters.at(filters.memory, values_at(filters.offset, leaders)),
        seating.pointer,
        stored(tables.made, which, memories),
        values_at(seating.shape[-1], last.instances[leaders, 0]),
    )
    table, shares = tabulate(call, len(gangs))
    return PlacedCalls(call, table, shares, np.zeros_like(shares))


def _epilogues(
    sums: JoinedSums,
    gangs: Sequence[list[int]],
    seating: Strided,
    last: Links,
    forwarding: Forwarding,
    memories: Memories,
) -> PlacedCalls:
    """Each chain's sums go through the formula of its last instruction, and are stored."""
    site, work, _, instances = last
    shares, seats = np.empty((2, len(instances)), np.int64)
    seated = instances[np.concatenate(gangs), 0]
    shares[seated] = [share for share, gang in enumerate(gangs) for _ in gang]
    seats[seated] = [seat for gang in gangs for seat in range(len(gang))]
    seated_sums = seating.part(0, seats, 1).arranged(range(1, len(seating.shape)))
    extras = [memories.find(forwarding.source(site, tile), site.scope) for tile in work.extras]
    out = memories.find(forwarding.results[site], site.scope)
    epilogue, inputs = work.epilogue, [seated_sums, *extras]
    if sums.excess:
        epilogue, inputs = sums.excess.taken_off(epilogue, inputs, np.argsort(instances[:, 0]))
    call = loop_call(out, inputs, epilogue)
    return PlacedCalls(call, tabulate(call, len(instances))[0], shares, 1 + seats)
