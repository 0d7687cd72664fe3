"""A tile that is said to be held was loaded by earlier kernels, and nothing has overwritten it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mlu_sim import isa, limits
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.isa.index import Ints
from mlu_sim.isa.operands import SRAM
from mlu_sim.isa.program import Program
from mlu_sim.trace import Region, Site, Trace
from mlu_sim.verifier.order import Order
from mlu_sim.verifier.signatures import expect, with_instruction

# Copies that agree in this put each position of the first axis in the same place. It has the core,
# where position 0 would lie, and the origin and the extents along the other axes.
_Column: TypeAlias = tuple[int, ...]


class _Place(NamedTuple):
    """Of a held tile."""

    core: int
    start: int
    end: int
    column: _Column
    positions: range


def holds_tiles(trace: Trace) -> bool:
    return any(isinstance(site.work, isa.Load) and site.work.held for site in trace.work)


def check_holds(program: Program, traces: Sequence[Trace], order: Order, number: int) -> set[int]:
    """Of each run of one kernel. Gives the kernels that ran since its tiles began to arrive."""
    by_source: defaultdict[tuple[object, ...], list[Site]] = defaultdict(list)
    for site in traces[number].work:
        if isinstance(site.work, isa.Load) and site.work.held:
            by_source[_source_of(site.work)].append(site)
    stacks = {stack.memory for stack in program.stacks}
    involved: set[int] = set()
    for sites in by_source.values():
        load = sites[0].work
        assert isinstance(load, isa.Load)
        passed: list[int] = []  # the latest history that was found to bring the tiles
        for run in np.flatnonzero(order.kernels == number).tolist():
            recent = slice(max(run - limits.HOLD, 0), run + 1)
            history = order.kernels[recent]
            if load.source.view.memory in stacks:  # in another turn it is another tensor
                other_turns = np.flatnonzero(order.turns[recent] != order.turns[run])
                history = history[other_turns.max(initial=-1) + 1 :]
            if passed and history[-len(passed) :].tolist() == passed:
                continue
            try:
                needed = _check_held(sites, program, [traces[n] for n in history])
            except Error as fault:
                raise with_instruction(fault, load) from None
            passed = history[-needed:].tolist()
            involved.update(passed)
    return involved


def _source_of(load: isa.Load) -> tuple[object, ...]:
    return load.source.view, load.fill, load.out.memory, load.out.strides


def _check_held(sites: Sequence[Site], program: Program, runs: Sequence[Trace]) -> int:
    """Gives how many of the last runs it took."""
    load = sites[0].work
    assert isinstance(load, isa.Load)
    view, memory = load.source.view, load.out.memory
    tensor = next((s.members[0] for s in program.stacks if s.memory == view.memory), view.memory)
    is_constant = any(constant.memory == tensor for constant in program.constants)
    expect(is_constant and isinstance(view.offset, int), "A held tile is part of one constant.")
    expect(memory != SRAM and view.shape, "A held tile has an axis, and lies in nram or wram.")
    held = {place for site in sites for place in _places(site)}
    if not held:
        return 1
    for first, second in itertools.pairwise(sorted(held, key=lambda own: (own.core, own.start))):
        expect(first.core != second.core or first.end <= second.start, "Two held tiles overlap.")
    wanted: defaultdict[_Column, set[int]] = defaultdict(set)
    for place in held:
        wanted[place.column].update(place.positions)
    missing = {column: set(positions) for column, positions in wanted.items()}
    region = Region(memory, min(own.start for own in held), max(own.end for own in held))
    uses = np.concatenate([_steps(site)[_is_held(site)] for site in sites])
    for count, trace in enumerate(reversed(runs), 1):
        for site in trace.work:
            if not (site.written and site.uses[-1].hull.overlaps(region)):
                continue
            writes = _steps(site)[~_is_held(site)]
            if count == 1 and (writes > uses.max()).all():
                continue
            brings_it = isinstance(site.work, isa.Load) and _source_of(site.work) == _source_of(
                load
            )
            in_time = count > 1 or writes.max() < uses.min()
            expect(brings_it and in_time, "A held tile is overwritten, or not all loaded.")
            for column, positions in _slices(site, slice(None)):
                expect(wanted[column].issuperset(positions), "A load misplaces a held tile.")
                missing[column].difference_update(positions)
        if not any(missing.values()):
            return count
    raise Error(f"The {limits.HOLD} kernels before have not loaded all of a held tile.")


def _steps(site: Site) -> Array:
    return np.asarray(site.scope.instances[0] + site.position)


def _is_held(site: Site) -> Array:
    """By instance."""
    held = site.scope.value(site.work.held) if isinstance(site.work, isa.Load) else 0
    return np.broadcast_to(held != 0, site.scope.instances[0].shape)


def _places(site: Site) -> Iterator[_Place]:
    """Of the instances that are held."""
    chosen = _is_held(site)
    result = site.uses[-1]
    spans = _rows(site, [result.start, result.end], chosen)
    for (core, start, end), piece in zip(spans, _slices(site, chosen), strict=True):
        yield _Place(core, start, end, *piece)


def _slices(site: Site, chosen: Array | slice) -> Iterator[tuple[_Column, range]]:
    """For each of those instances of a load, its positions along the first axis."""
    load, scope = site.work, site.scope
    assert isinstance(load, isa.Load)
    first, *origin = scope.values(load.source.origin)
    count, *extents = scope.values(load.out.shape)
    base = scope.value(load.out.offset) - first * load.out.strides[0] * load.out.dtype.itemsize
    for row in _rows(site, [base, *origin, *extents, first, first + count], chosen):
        yield row[:-2], range(*row[-2:])


def _rows(site: Site, figures: Sequence[Ints], chosen: Array | slice) -> Iterator[tuple[int, ...]]:
    """For each of those instances, its core and its figures."""
    cores = site.scope.instances[1]
    table = np.empty((1 + len(figures), len(cores)), np.int64)
    for number, figure in enumerate([cores, *figures]):
        table[number] = figure
    return zip(*table[:, chosen].tolist(), strict=True)
