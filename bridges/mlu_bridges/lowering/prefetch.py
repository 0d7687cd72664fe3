"""Makes a kernel load, ahead of its barriers, slices of the weights of a later kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from mlu_sim import isa
from mlu_sim.isa.index import CORE, Index, combine
from mlu_sim.isa.program import Kernel, Let, Loop, Statement, instructions_in
from mlu_sim.trace import Region


class Prefetch(NamedTuple):
    """Launches are known by their turns."""

    holder: int
    region: Region  # of WRAM, on every core
    slices: dict[int, range]  # for each launch that loads: along the first axis of every tile

    @property
    def turns(self) -> range:
        """A kernel may start to load while the one before it runs."""
        return range(min(self.slices) - 1, self.holder + 1)


def slices_of(holder: Kernel, positions: range) -> Kernel:
    """The loops round its held loads, with real loads in them."""
    return replace(holder, body=tuple(_sliced(holder.body, positions)))


def with_prefetches(loader: Kernel, wanted: Sequence[Kernel]) -> Kernel:
    parts = [*wanted, loader]
    cores = max(kernel.cores for kernel in parts)
    names = [*["ahead"] * len(wanted), "own"]
    body = (
        Loop(name, 1 if kernel.cores == cores else _once_if(kernel.cores - CORE), kernel.body)
        for name, kernel in zip(names, parts, strict=True)
    )
    return replace(loader, cores=cores, body=tuple(body))


def _once_if(positive: Index) -> Index:
    return combine("min", 1, positive)


def _is_held(instruction: Statement) -> bool:
    return isinstance(instruction, isa.Load) and instruction.held is True


def _sliced(body: Sequence[Statement], positions: range) -> Iterator[Statement]:
    for statement in body:
        if isinstance(statement, Let):
            yield statement
        elif isinstance(statement, Loop) and any(map(_is_held, instructions_in(statement.body))):
            yield replace(statement, body=tuple(_sliced(statement.body, positions)))
        elif isinstance(statement, isa.Load) and statement.held:
            yield from _slice_of(statement, positions)


def _slice_of(load: isa.Load, positions: range) -> Iterator[Statement]:
    tile, box = load.out, load.source
    count = combine("min", positions.stop, tile.shape[0]) - positions.start
    skipped = positions.start * tile.strides[0] * tile.dtype.itemsize
    tile = replace(tile, offset=tile.offset + skipped, shape=(count, *tile.shape[1:]))
    box = replace(box, origin=(box.origin[0] + positions.start, *box.origin[1:]))
    part = isa.Load(tile, box, load.fill)
    if not isinstance(count, int):
        yield Loop("unless_empty", _once_if(count), (part,))
    elif count > 0:
        yield part
