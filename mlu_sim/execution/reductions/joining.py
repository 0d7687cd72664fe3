"""A kernel that only reduces tensors, as few large calls.

The instructions of a chain become one long sum, and the chains one box. A kernel of any other form
runs step by step.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlu_sim import isa
from mlu_sim.execution.reductions.calls import Operands, reduce_calls
from mlu_sim.execution.tables.calls import Strided, is_one, tabulate
from mlu_sim.execution.tables.chains import Chains, chains_in
from mlu_sim.execution.tables.coalescing import coalesced
from mlu_sim.execution.tables.forwarding import Forwarding
from mlu_sim.execution.tables.memories import Memories, Workspace
from mlu_sim.execution.tables.nests import Ending
from mlu_sim.execution.tables.padding import padding_of
from mlu_sim.execution.tables.phases import PlacedCalls
from mlu_sim.execution.tables.slicing import in_depthwise_slices, in_slices
from mlu_sim.isa.index import Ints
from mlu_sim.isa.operands import Tile
from mlu_sim.trace import Site


def joined_reduction(
    sites: Sequence[Site], forwarding: Forwarding, memories: Memories
) -> list[PlacedCalls] | None:
    chains = chains_in(sites, isa.Reduce, forwarding)
    operands = _of_chains(chains, forwarding, memories) if chains else None
    if chains is None or operands is None:
        return None
    site, work, _, instances = chains.last
    if whole := coalesced(operands.all, forwarding.results[site], site.scope, instances[:, 0]):
        is_depthwise = forwarding.source(site, work.inputs[0]).windows and work.inputs[1:]
        operands = operands.replaced((in_depthwise_slices if is_depthwise else in_slices)(whole))
    placed = []
    for call in reduce_calls(work, operands, memories, Workspace(memories)):
        rows, shares = tabulate(call, np.size(operands.out.offset))
        placed.append(PlacedCalls(call, rows, shares, np.zeros_like(shares)))
    return placed


def _of_chains(
    chains: Chains[isa.Reduce], forwarding: Forwarding, memories: Memories
) -> Operands | None:
    """With an instance for each chain, if its pieces lie side by side along an axis."""
    site, work, places, instances = chains.last

    def found(reader: Site, tiles: Sequence[Tile]) -> list[Strided]:
        return [memories.find(forwarding.source(reader, tile), reader.scope) for tile in tiles]

    last = Operands(
        memories.find(forwarding.results[site], site.scope),
        found(site, work.inputs),
        Ending(work.epilogue, found(site, work.extras)),
        padding_of(forwarding.source(site, work.inputs[0]), site.scope, memories),
    )
    last = last.replaced([operand.at(instances[:, 0]) for operand in last.all])
    if places[0] == 0:
        return last
    forms = {(links.work.kind, links.work.formula) for links in chains.links}
    is_padded = any(source.fill is not None for source in forwarding.sources.values())
    # A plain sum may be vast, and is more accurate in pieces.
    if len(forms) > 1 or is_padded or len(work.inputs) == 1:
        return None
    pieces = [found(links.site, links.work.inputs) for links in chains.links]
    summed = (axis for axis, extent in enumerate(last.out.shape) if is_one(extent))
    inputs = next(filter(None, (_joined_along(axis, pieces, chains) for axis in summed)), None)
    return last._replace(inputs=inputs) if inputs else None


def _joined_along(
    axis: int, pieces: Sequence[Sequence[Strided]], chains: Chains[isa.Reduce]
) -> list[Strided] | None:
    """`pieces` are by instruction, and then by input. The result has an instance for each chain."""
    lengths = chains.gather(_extent(inputs, axis) for inputs in pieces)
    passed = lengths.cumsum(1) - lengths
    opening = next(n for n, links in enumerate(chains.links) if links.places[0] == 0)
    joined = []
    for parts in zip(*pieces, strict=True):
        first = parts[opening]
        offsets = chains.gather(part.offset for part in parts)
        if (offsets != offsets[:, :1] + passed * first.step(axis)).any():
            return None
        for part, inputs in zip(parts, pieces, strict=True):
            moving = (own for own in range(len(part.shape)) if not is_one(_extent(inputs, own)))
            is_alike = all(part.step(own) == first.step(own) for own in moving)
            if not is_alike or (part.memory, part.dtype) != (first.memory, first.dtype):
                return None
        for other in (own for own in range(len(first.shape)) if own != axis):
            extents = chains.gather(part.shape[other] for part in parts)
            if (extents != extents[:, :1]).any():
                return None
        whole = first.at(chains.links[opening].instances[:, 0])
        strides = tuple(map(first.step, range(len(first.shape))))
        joined.append(replace(whole, strides=strides).part(axis, 0, lengths.sum(1)))
    return joined


def _extent(inputs: Sequence[Strided], axis: int) -> Ints:
    return next((own.shape[axis] for own in inputs if not is_one(own.shape[axis])), 1)
