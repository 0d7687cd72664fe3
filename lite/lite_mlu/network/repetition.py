"""Finds the blocks of a network: stretches in which its operators recur with one period."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from lite_mlu.network.blocks import Block, block_of
from lite_mlu.network.ir import Network
from lite_mlu.network.signatures import signature_of
from mlu_sim.dtypes import Array

_FEWEST_TURNS = 3
# A chain of single products, or of convolutions, gains more from groups that span its layers.
_FEWEST_MATRICES = 2
_CONVOLUTIONS = ("Conv", "conv2d", "conv3d")
_MOST_PERIODS = 64
_NEIGHBOURS = 32  # of an operator with a matrix, among those like it, that may be a period away
_CUTS_TRIED = 4


class _Stretch(NamedTuple):
    start: int
    stop: int
    period: int

    @property
    def saving(self) -> int:
        """The operators that one body would stand for, besides its own."""
        return ((self.stop - self.start) // self.period - 1) * self.period


def blocks_of(network: Network) -> list[Block]:
    """In order. They do not overlap."""
    has_matrix = np.array([_reads_a_matrix(network, op.inputs) for op in network.operators], bool)
    if has_matrix.sum() < _FEWEST_TURNS * _FEWEST_MATRICES:
        return []
    numbers: dict[Hashable, int] = {}
    signatures = (signature_of(op, network.constants) for op in network.operators)
    kinds = np.array([numbers.setdefault(signature, len(numbers)) for signature in signatures])
    found: dict[int, Block] = {}
    seen: list[_Stretch] = []
    for stretch in sorted(_stretches(kinds, has_matrix), key=lambda own: -own.saving):
        if any(other.start <= stretch.start and stretch.stop <= other.stop for other in seen):
            continue  # a multiple of a period, or a part of one
        body = slice(stretch.start, stretch.start + stretch.period)
        convolves = any(word in op.kind for op in network.operators[body] for word in _CONVOLUTIONS)
        if convolves or has_matrix[body].sum() < _FEWEST_MATRICES:
            seen.append(stretch)
        elif placed := _best_block(network, stretch, found):
            found[placed[0]] = placed[1]
            seen.append(stretch)
    return [found[start] for start in sorted(found)]


def _reads_a_matrix(network: Network, names: tuple[str, ...]) -> bool:
    shapes = (network.constants[name].shape for name in names if name in network.constants)
    return any(sum(size > 1 for size in shape) >= 2 for shape in shapes)


def _stretches(kinds: Array, has_matrix: Array) -> Iterator[_Stretch]:
    places = defaultdict(list)
    for place in np.flatnonzero(has_matrix).tolist():
        places[kinds[place]].append(place)
    periods = set()
    for alike in places.values():
        for first in (0, len(alike) // 2):
            periods |= {place - alike[first] for place in alike[first + 1 :][:_NEIGHBOURS]}
    for period in sorted(periods)[:_MOST_PERIODS]:
        recurs = np.r_[False, kinds[period:] == kinds[:-period], False]
        edges = np.flatnonzero(recurs[1:] != recurs[:-1]).reshape(-1, 2)
        long = edges[edges[:, 1] - edges[:, 0] >= (_FEWEST_TURNS - 1) * period]
        yield from (_Stretch(start, stop + period, period) for start, stop in long.tolist())


def _best_block(
    network: Network, stretch: _Stretch, taken: dict[int, Block]
) -> tuple[int, Block] | None:
    """With its start. The first or the last turn may be wired in another way than the rest."""
    period = stretch.period
    for start in _cuts(network, stretch)[:_CUTS_TRIED]:
        most = (stretch.stop - start) // period
        for late, fewer in ((0, 0), (1, 1), (0, 1), (1, 2)):
            first, count = start + late * period, most - fewer
            is_free = all(
                first + count * period <= other or other + sum(map(len, block.turns)) <= first
                for other, block in taken.items()
            )
            if (
                is_free
                and count >= _FEWEST_TURNS
                and (found := block_of(network, first, period, count))
            ):
                return first, found
    return None


def _cuts(network: Network, stretch: _Stretch) -> list[int]:
    """Where a turn could start, the best first: where least is carried, and nothing would fuse."""
    start, stop, period = stretch
    second = start + period  # the first period may read other things than the rest
    operators = network.operators[start : min(second + 2 * period, stop)]
    readers = defaultdict(list)
    for place, op in enumerate(operators, start):
        for name in op.reads:
            readers[name].append(place)
    crossing = np.zeros(len(operators) + 1, int)
    for place, op in enumerate(operators):
        for name in filter(readers.__contains__, op.outputs):
            crossing[place + 1 : readers[name][-1] - start + 1] += 1

    def cost(cut: int) -> tuple[int, bool, int]:
        before, after = network.operators[cut + period - 1 : cut + period + 1]
        is_shared = any(len(readers.get(name, ())) > 1 for name in before.outputs)
        stands_alone = (
            is_shared or "norm" in after.kind.lower() or _reads_a_matrix(network, after.inputs)
        )
        return crossing[cut + period - start], not stands_alone, -((stop - cut) // period)

    return sorted(range(start, second), key=cost)
