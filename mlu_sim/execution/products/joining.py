"""Joins the products of a kernel's tiles into few large calls.

A chip's tiles are small for the host: their sums are short and their rows few. So a chain's
products become one long sum, and a batch of chains with the same filter becomes one call. Each
address is still that of an instruction, and a kernel of any other form runs step by step.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from mlu_sim.execution.native.code import LANES
from mlu_sim.execution.products.batch_tables import BatchTables
from mlu_sim.execution.products.joined_sums import JoinedSums, joined_sums
from mlu_sim.execution.products.offset_tables import (
    product_call,
    stored,
)
from mlu_sim.execution.tables.calls import (
    Pointer,
    Strided,
    tabulate,
    values_at,
)
from mlu_sim.execution.tables.chains import Links, chains_in
from mlu_sim.execution.tables.forwarding import Forwarding, forward
from mlu_sim.execution.tables.memories import Memories, Workspace
from mlu_sim.execution.tables.nests import loop_call
from mlu_sim.execution.tables.phases import Phase, PlacedCalls
from mlu_sim.isa import Product
from mlu_sim.isa.index import ceil_div, greatest, round_up
from mlu_sim.trace import Site

_ROWS_IN_A_BATCH = 128
_TERMS_TO_AN_ELEMENT = 32  # the host multiplies so many in the time that it moves one


def joined_phases(sites: Sequence[Site], layer: str, memories: Memories) -> list[Phase] | None:
    if not any(isinstance(site.work, Product) for site in sites):
        return None
    forwarding = forward(sites, through_padding=True)
    chains = chains_in(sites, Product, forwarding)
    sums = joined_sums(chains, forwarding, memories) if chains else None
    if chains is None or sums is None:
        return None
    site, work, _, _ = chains.last
    shape = site.scope.values(work.out.shape)
    columns = greatest(shape[-1])
    batches = _batches(sums, columns)
    # A batch leaves its sums in the workspace, where each of its chains has a slot.
    slots = max(map(len, batches))
    room = [slots, *map(greatest, shape[:-1]), round_up(columns, LANES)]
    slotting = Workspace(memories).take(work.sum_type, [slots, *shape], room)
    placed = [
        _products(sums, batches, slotting, chains.last, memories),
        _epilogues(sums, batches, slotting, chains.last, forwarding, memories),
    ]
    results = int(sums.rows.extents.prod(1).sum()) * columns
    phase = Phase(layer, placed, results * (1 + len(sums.terms.x) // _TERMS_TO_AN_ELEMENT))
    if sums.copy is None:
        return [phase]
    return [Phase(layer, sums.copy.calls(memories), sums.copy.elements), phase]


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


def _products(
    sums: JoinedSums,
    batches: Sequence[list[int]],
    slotting: Strided,
    last: Links[Product],
    memories: Memories,
) -> PlacedCalls:
    rows = sums.rows
    tables = BatchTables(sums, slotting, memories)
    which = np.array(list(map(tables.number_for, batches)))
    leaders = np.array([batch[0] for batch in batches])
    filters = sums.filters.layout
    call = product_call(
        Pointer(rows.memory, rows.starts[leaders]),
        sums.filters.at(filters.memory, values_at(filters.offset, leaders)),
        slotting.pointer,
        stored(tables.made, which, memories),
        values_at(slotting.shape[-1], last.instances[leaders, 0]),
    )
    table, shares = tabulate(call, len(batches))
    return PlacedCalls(call, table, shares, np.zeros_like(shares))


def _epilogues(
    sums: JoinedSums,
    batches: Sequence[list[int]],
    slotting: Strided,
    last: Links[Product],
    forwarding: Forwarding,
    memories: Memories,
) -> PlacedCalls:
    """Each chain's sums go through the formula of its last instruction, and are stored."""
    site, work, _, instances = last
    shares, slots = np.empty((2, len(instances)), np.int64)
    members = instances[np.concatenate(batches), 0]
    shares[members] = [share for share, batch in enumerate(batches) for _ in batch]
    slots[members] = [slot for batch in batches for slot in range(len(batch))]
    seated_sums = slotting.part(0, slots, 1).arranged(range(1, len(slotting.shape)))
    extras = [memories.find(forwarding.source(site, tile), site.scope) for tile in work.extras]
    out = memories.find(forwarding.results[site], site.scope)
    epilogue, inputs = work.epilogue, [seated_sums, *extras]
    if sums.excess:
        epilogue, inputs = sums.excess.taken_off(epilogue, inputs, np.argsort(instances[:, 0]))
    call = loop_call(out, inputs, epilogue)
    return PlacedCalls(call, tabulate(call, len(instances))[0], shares, 1 + slots)
