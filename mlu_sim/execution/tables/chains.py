"""Finds the sums that a kernel takes in several instructions, and then only stores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from mlu_sim import isa
from mlu_sim.dtypes import Array
from mlu_sim.execution.tables.calls import values_at
from mlu_sim.execution.tables.forwarding import Forwarding
from mlu_sim.formula import IDENTITY
from mlu_sim.isa.index import Ints
from mlu_sim.isa.operands import Box, Tile
from mlu_sim.trace import Site

W = TypeVar("W", bound=isa.Accumulating)


class Links(NamedTuple, Generic[W]):
    """What one instruction adds to all the chains."""

    site: Site
    work: W
    places: Array  # along a chain
    instances: Array  # by chain, then by place


@dataclass(frozen=True)
class Chains(Generic[W]):
    """In a chain, each instruction adds to the sums of the one before. All have the same length."""

    links: Sequence[Links[W]]
    last: Links[W]

    def gather(self, values: Iterable[Ints]) -> Array:
        """From a value for each of the instructions' instances, one by chain and by place."""
        length = int(self.last.places[0]) + 1
        gathered = np.empty((len(self.last.instances), length), np.int64)
        for links, value in zip(self.links, values, strict=True):
            gathered[:, links.places] = values_at(value, links.instances)
        return gathered


def chains_in(sites: Sequence[Site], kind: type[W], forwarding: Forwarding) -> Chains[W] | None:
    """If that is all that these instructions do, and nothing depends on when they do it."""
    sites = [site for site in sites if site not in forwarding.skipped]
    works = [site.work for site in sites if isinstance(site.work, kind)]
    if not 0 < len(works) == len(sites) or not all(_is_link(site, forwarding) for site in sites):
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
    for number, (site, work) in enumerate(zip(sites, works, strict=True)):
        places = np.flatnonzero(numbers[0] == number)
        links.append(Links(site, work, places, order[:, places] - sum(counts[:number])))
    chains = Chains(links, links[numbers[0, -1]])
    return chains if _are_linked(chains) else None


def _is_link(site: Site, forwarding: Forwarding) -> bool:
    """A sum over tensors that the kernel does not change, which goes on as it is."""
    work = site.work
    if isinstance(work, isa.Reduce):
        operands: Sequence[Tile | int] = (*work.inputs, *work.extras)
    elif isinstance(work, isa.Product) and not work.is_packed:
        operands = (work.x, work.w, work.x_zero, work.w_zero, *work.extras)
    else:
        return False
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


def _are_linked(chains: Chains[W]) -> bool:
    """Whether the partial sums of each instruction are the very tile that the one before wrote."""
    works = [own.work for own in chains.links]
    if len({(type(work), work.sum_type, len(work.out.shape)) for work in works}) > 1:
        return False
    if any(((own.places == 0) != (own.work.partial is None)).any() for own in chains.links):
        return False
    written = _geometry(chains, [work.out for work in works])
    taken = _geometry(chains, [work.partial or work.out for work in works])
    extents = written[-len(chains.last.work.out.shape) :]
    return bool((taken[..., 1:] == written[..., :-1]).all() and (extents == extents[..., :1]).all())


def _geometry(chains: Chains[W], tiles: Sequence[Tile]) -> Array:
    """The offset, strides and extents of a tile of each instruction, by chain and by place."""
    described = [
        own.site.scope.values((tile.offset, *tile.strides, *tile.shape))
        for own, tile in zip(chains.links, tiles, strict=True)
    ]
    return np.stack([chains.gather(values) for values in zip(*described, strict=True)])
