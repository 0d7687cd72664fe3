"""Finds the sums that a kernel takes in several instructions, and then only stores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlu_sim import isa
from mlu_sim.dtypes import Array
from mlu_sim.execution.tables.calls import values_at
from mlu_sim.execution.tables.forwarding import Forwarding
from mlu_sim.formula import IDENTITY
from mlu_sim.isa.index import Ints
from mlu_sim.isa.operands import Box, Tile
from mlu_sim.trace import Site


class Links(NamedTuple):
    """What one instruction adds to all the chains."""

    site: Site
    work: isa.MatMul | isa.Conv
    places: Array  # along a chain
    instances: Array  # by chain, then by place


@dataclass(frozen=True)
class Chains:
    """In a chain, each product adds to the sums of the one before. All have the same length."""

    links: Sequence[Links]
    last: Links

    def gather(self, values: Iterable[Ints]) -> Array:
        """From a value for each of the instructions' instances, one by chain and by place."""
        length = int(self.last.places[0]) + 1
        gathered = np.empty((len(self.last.instances), length), np.int64)
        for links, value in zip(self.links, values, strict=True):
            gathered[:, links.places] = values_at(value, links.instances)
        return gathered


def chains_in(sites: Sequence[Site], forwarding: Forwarding) -> Chains | None:
    """If that is all that these instructions do, and nothing depends on when they do it."""
    if not sites or not all(_is_link(site, forwarding) for site in sites):
        return None
    steps = np.concatenate([site.scope.instances[0] + site.position for site in sites])
    cores = np.concatenate([site.scope.instances[1] for site in sites])
    counts = [len(site.scope.instances[1]) for site in sites]
    order = np.lexsort((steps, cores))
    numbers = np.repeat(np.arange(len(sites)), counts)[order]
    ends = np.flatnonzero(np.array([site in forwarding.results for site in sites])[numbers])
    if not len(ends) or len(order) != len(ends) * (ends[0] + 1):
        return None
    order, numbers = order.reshape(len(ends), -1), numbers.reshape(len(ends), -1)
    if (numbers != numbers[0]).any() or (cores[order] != cores[order[:, :1]]).any():
        return None
    links = []
    for number, site in enumerate(sites):
        assert isinstance(site.work, isa.MatMul | isa.Conv)
        places = np.flatnonzero(numbers[0] == number)
        links.append(Links(site, site.work, places, order[:, places] - sum(counts[:number])))
    chains = Chains(links, links[numbers[0, -1]])
    return chains if _are_linked(chains) else None


def _is_link(site: Site, forwarding: Forwarding) -> bool:
    """A product of tensors that the kernel does not change, whose sums go on as they are."""
    work = site.work
    if not isinstance(work, isa.MatMul | isa.Conv) or work.is_packed:
        return False
    operands = (work.x, work.w, work.x_zero, work.w_zero, *work.extras)
    sources = [forwarding.source(site, tile) for tile in operands if isinstance(tile, Tile)]
    return (
        all(isinstance(source.place, Box) for source in sources)
        and all(source.fill is None for source in sources[1:])
        and (site, work.partial) not in forwarding.sources
        and (work.partial is None or work.partial.dtype == work.sum_type)
        and (
            site in forwarding.results
            or (work.epilogue == IDENTITY and work.out.dtype == work.sum_type)
        )
    )


def _are_linked(chains: Chains) -> bool:
    """Whether each product takes as its partial sums the very tile that the one before wrote."""
    works = [own.work for own in chains.links]
    if len({(type(work), work.sum_type, len(work.out.shape)) for work in works}) > 1:
        return False
    if any(((own.places == 0) != (own.work.partial is None)).any() for own in chains.links):
        return False
    written = _geometry(chains, [work.out for work in works])
    taken = _geometry(chains, [work.partial or work.out for work in works])
    extents = written[-len(chains.last.work.out.shape) :]
    return bool((taken[..., 1:] == written[..., :-1]).all() and (extents == extents[..., :1]).all())


def _geometry(chains: Chains, tiles: Sequence[Tile]) -> Array:
    """The offset, strides and extents of a tile of each instruction, by chain and by place."""
    described = [
        own.site.scope.values((tile.offset, *tile.strides, *tile.shape))
        for own, tile in zip(chains.links, tiles, strict=True)
    ]
    return np.stack([chains.gather(values) for values in zip(*described, strict=True)])
