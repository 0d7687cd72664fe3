"""Merges neighbouring kernels, where their tensors would fill half of gsram or more.

Each kind of merge is a function of two launches. It is taken if the estimate finds it faster.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeAlias

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.allocation import gsram_capacity
from mlu_bridges.memory.placement import Placement
from mlu_bridges.select.merging.gathers import gathering
from mlu_bridges.select.merging.pairs import paired
from mlu_bridges.select.merging.prologues import with_prologue
from mlu_bridges.tiling.search import Tiler
from mlu_sim.isa.notation import Name

# From the writer of a tensor and one of its readers, a launch that does the work of both.
Merge: TypeAlias = Callable[[Launch, Launch], Launch | None]

_WORTH_A_SEARCH = 0.5  # of gsram; a smaller tensor passes through it quickly
_WORTH_A_PROLOGUE = 0.9  # of the cycles; kernels that stay apart can still be grouped, and prefetch


def merged(launches: Sequence[Launch], placement: Placement, tiler: Tiler) -> list[Launch]:
    """Products are paired first, so that the rows of a pair are gathered once."""
    merger = _Merger(launches, placement, tiler)
    large = [turn for turn, launch in enumerate(launches) if merger.touches_much(launch)]
    for turn in large:
        if launches[turn].kernel.listed:
            merger.into_all_readers(turn, paired)
    for turn in large:
        if isinstance(launches[turn].kernel.body[0], ir.Gather):
            merger.into_all_readers(turn, gathering)
    for turn in large:
        merger.into_the_next(turn)
    return list(merger.launches.values())


class _Merger:
    def __init__(self, launches: Sequence[Launch], placement: Placement, tiler: Tiler) -> None:
        self.launches = dict(enumerate(launches))  # by their first turns
        self._placement = placement
        self._tiler = tiler

    def touches_much(self, launch: Launch) -> bool:
        return any(self._share_of_gsram(owner) >= _WORTH_A_SEARCH for owner in launch.owners)

    def into_all_readers(self, turn: int, merge: Merge) -> None:
        writer = self.launches.get(turn)
        if writer is None or not (readers := self._other_users(turn)) or self._is_output(writer):
            return
        if min(readers) < turn or not self._can_wait(turn, max(readers)):
            return
        merges = {number: own for number in readers if (own := merge(writer, readers[number]))}
        if len(merges) < len(readers):
            return
        cycles = self._cycles(merges.values())
        if cycles < math.inf and cycles < self._cycles([writer, *readers.values()]):
            self.launches |= merges
            del self.launches[turn]

    def into_the_next(self, turn: int) -> None:
        """Others may need its result too, which is then stored as before."""
        writer, reader = self.launches.get(turn), self.launches.get(turn + 1)
        if not (writer and reader and self._can_wait(turn, turn + 1)):
            return
        is_stored = self._is_output(writer) or list(self._other_users(turn)) != [turn + 1]
        if reader.kernel.products and not is_stored:
            return  # a group spares as much, and leaves the product free to cut its columns
        if both := with_prologue(writer, reader, is_stored):
            in_a_group = writer.read_owners if is_stored else writer.owners
            cycles = self._cycles([both], in_a_group) / _WORTH_A_PROLOGUE
            if cycles < math.inf and cycles < self._cycles([writer, reader], in_a_group):
                self.launches[turn + 1] = both
                del self.launches[turn]

    def _other_users(self, turn: int) -> dict[int, Launch]:
        """Of that launch's results."""
        results = self.launches[turn].written_owners
        others = ((number, own) for number, own in self.launches.items() if number != turn)
        return {number: own for number, own in others if results.intersection(own.owners)}

    def _is_output(self, writer: Launch) -> bool:
        return not writer.written_owners.isdisjoint(self._placement.outputs.values())

    def _can_wait(self, turn: int, until: int) -> bool:
        """Whether that launch's work would give the same as part of the later one."""
        writer = self.launches[turn]
        meanwhile = filter(None, map(self.launches.get, range(turn + 1, until + 1)))
        return all(
            own.nest == writer.nest and own.written_owners.isdisjoint(writer.owners)
            for own in meanwhile
        )

    def _share_of_gsram(self, owner: str) -> float:
        """That which an activation would take."""
        node = self._placement.nodes[Name(owner)]
        size = 0 if node.constant else node.size * node.dtype.itemsize
        return size / max(gsram_capacity(self._tiler.chip), 1)

    def _cycles(self, launches: Iterable[Launch], in_a_group: Collection[str] = ()) -> float:
        """With each activation in gsram, if it fits there or a group could keep it there."""

        def is_near(owner: str) -> bool:
            return owner in in_a_group or self._share_of_gsram(owner) <= 1

        return sum(self._tiler.estimated_cycles(own.kernel_if_near(is_near)) for own in launches)
