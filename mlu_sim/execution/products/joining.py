"""Joins the products of a kernel's tiles into few large calls.

A chip's tiles are small for the host: their sums are short and their rows few. So a chain's
products become one long sum, and a batch of chains with the same filter becomes one call. Each
address is still that of an instruction, and a kernel of any other form runs step by step.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.execution.native.code import LANES
from mlu_sim.execution.products.batch_tables import BatchTables
from mlu_sim.execution.products.joined_sums import JoinedSums, joined_sums
from mlu_sim.execution.products.offset_tables import product_call, stored
from mlu_sim.execution.products.outlet import Outlet, can_leave_through
from mlu_sim.execution.tables.calls import Pointer, Strided, tabulate, values_at
from mlu_sim.execution.tables.chains import Links, chains_in
from mlu_sim.execution.tables.forwarding import Forwarding, Standin, forward
from mlu_sim.execution.tables.memories import Memories, Workspace
from mlu_sim.execution.tables.nests import Ending, loop_call
from mlu_sim.execution.tables.phases import Phase, PlacedCalls
from mlu_sim.isa import Product
from mlu_sim.isa.index import Ints, ceil_div, greatest, round_up
from mlu_sim.trace import Site

_ROWS_IN_A_BATCH = 256
_TERMS_TO_AN_ELEMENT = 32  # the host multiplies so many in the time that it moves one


def joined_phases(sites: Sequence[Site], layer: str, memories: Memories) -> list[Phase] | None:
    if not any(isinstance(site.work, Product) for site in sites):
        return None
    forwarding = forward(sites, through_padding=True)
    chains = chains_in(sites, Product, forwarding)
    sums = joined_sums(chains, forwarding, memories) if chains else None
    if chains is None or sums is None:
        return None
    out, ending = _results(sums, chains.last, forwarding, memories)
    columns = greatest(out.shape[-1])
    batches = _batches(sums, columns)
    if can_leave_through(out, ending):
        numbers, _ = _seats(batches)
        outlet = Outlet(out, ending, _leaders(batches)[numbers])
        placed = [_products(sums, batches, outlet, out.shape[-1], memories)]
    else:
        placed = _through_the_workspace(sums, batches, out, ending, chains.last.work, memories)
    results = int(sums.rows.extents.prod(1).sum()) * columns
    phase = Phase(layer, placed, results * (1 + len(sums.terms.x) // _TERMS_TO_AN_ELEMENT))
    if sums.copy is None:
        return [phase]
    return [Phase(layer, sums.copy.calls(memories), sums.copy.elements), phase]


def _results(
    sums: JoinedSums, last: Links[Product], forwarding: Forwarding, memories: Memories
) -> tuple[Strided, Ending]:
    """For each chain, where its last instruction's result is stored, and how it is made."""
    site, work, _, instances = last

    def found(standin: Standin) -> Strided:
        return memories.find(standin, site.scope).at(instances[:, 0])

    out = found(forwarding.results[site])
    ending = Ending(work.epilogue, [found(forwarding.source(site, tile)) for tile in work.extras])
    return out, sums.excess.taken_off(ending, out) if sums.excess else ending


def _batches(sums: JoinedSums, columns: int) -> list[list[int]]:
    """Chains that have one filter, and are neighbours in x."""
    starts = sums.rows.starts
    rows = sums.rows.extents.prod(1)
    filters = np.broadcast_to(sums.filters.layout.offset, len(starts))
    order = np.lexsort((starts, filters))
    by_filter = np.split(order, np.flatnonzero(np.diff(filters[order])) + 1)
    most = max(_ROWS_IN_A_BATCH // int(rows.max()), 1)
    batches = []
    for chains in map(np.ndarray.tolist, by_filter):
        count = ceil_div(len(chains), most)
        edges = (number * len(chains) // count for number in range(count + 1))
        batches += [chains[first:end] for first, end in itertools.pairwise(edges)]
    # The larger of x and w is gone through once, and the smaller stays in the cache.
    x_is_larger = rows[by_filter[0]].sum() > columns * len(by_filter)
    return sorted(batches, key=lambda batch: starts[batch[0]]) if x_is_larger else batches


def _leaders(batches: Sequence[list[int]]) -> Array:
    return np.array([batch[0] for batch in batches])


def _seats(batches: Sequence[list[int]]) -> tuple[Array, Array]:
    """For each chain, the number of its batch and its place in that."""
    seats = [(number, place) for number, own in enumerate(batches) for place in range(len(own))]
    numbers, places = np.transpose(seats)[:, np.argsort(np.concatenate(batches))]
    return numbers, places


def _products(
    sums: JoinedSums,
    batches: Sequence[list[int]],
    outlet: Outlet,
    columns: Ints,
    memories: Memories,
) -> PlacedCalls:
    rows = sums.rows
    leaders = _leaders(batches)
    tables = BatchTables(sums, outlet, memories)
    widths = np.broadcast_to(columns, len(rows.starts))[leaders].tolist()
    which = np.array(list(map(tables.number_for, batches, widths)))
    call = product_call(
        Pointer(rows.memory, rows.starts[leaders]),
        Pointer(sums.filters.layout.memory, values_at(sums.filters.layout.offset, leaders)),
        stored(tables.made, which, memories),
        outlet.arguments(leaders),
    )
    table, shares = tabulate(call, len(batches))
    return PlacedCalls(call, table, shares, np.zeros_like(shares))


def _through_the_workspace(
    sums: JoinedSums,
    batches: Sequence[list[int]],
    out: Strided,
    ending: Ending,
    work: Product,
    memories: Memories,
) -> list[PlacedCalls]:
    """A batch leaves each chain's sums in a slot, from which a loop nest makes the results."""
    *rows, columns = out.shape
    width = round_up(columns, LANES)
    room = [max(map(len, batches)), *map(greatest, (*rows, width))]
    shares, slots = _seats(batches)
    slotted = Workspace(memories).take(work.sum_type, [room[0], *out.shape], room)
    slotted = slotted.part(0, slots, 1).arranged(range(1, len(room)))
    call = loop_call(out, [slotted, *ending.extras], ending.epilogue)
    return [
        _products(sums, batches, Outlet(slotted), width, memories),
        PlacedCalls(call, tabulate(call, len(slots))[0], shares, 1 + slots),
    ]
