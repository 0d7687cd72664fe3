"""Lowers launches one after another, and puts those that repeat into their repeats."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlu_bridges.kernel.launch import Launch
from mlu_bridges.lowering.emit import emit
from mlu_bridges.lowering.layout import Layout, early_buffers, held_buffer, lay_out
from mlu_bridges.lowering.prefetch import Prefetch, with_prefetches
from mlu_bridges.lowering.synchronize import synchronize
from mlu_sim.chip import Chip
from mlu_sim.isa.program import Kernel, Repeat


def lower(
    launches: Sequence[Launch], chip: Chip, prefetches: Sequence[Prefetch] = ()
) -> tuple[Kernel | Repeat, ...]:
    """Their kernels have been through `pipeline`."""
    layouts = _layouts(launches, chip, prefetches)
    kernels = []
    for launch, layout, before in zip(launches, layouts, _predecessors(launches), strict=True):
        early = early_buffers(launch.kernel, layout, [layouts[number] for number in before])
        kernels.append(emit(replace(launch, kernel=synchronize(launch.kernel, early)), layout))
    wanted: defaultdict[int, list[tuple[Kernel, range]]] = defaultdict(list)
    for prefetch in prefetches:
        for loader, positions in prefetch.slices.items():
            wanted[loader].append((kernels[prefetch.holder], positions))
    for loader, slices in wanted.items():
        kernels[loader] = with_prefetches(kernels[loader], slices)
    return tuple(_nested(list(zip(launches, kernels, strict=True)), depth=0))


def _layouts(
    launches: Sequence[Launch], chip: Chip, prefetches: Sequence[Prefetch]
) -> list[Layout]:
    wram_ends: dict[int, int] = {}
    for prefetch in sorted(prefetches, key=lambda own: -own.region.start):
        wram_ends |= dict.fromkeys(prefetch.turns, prefetch.region.start)
    regions = {prefetch.holder: prefetch.region for prefetch in prefetches}
    layouts: list[Layout] = []
    for turn, launch in enumerate(launches):
        buffer = held_buffer(launch.kernel) if turn in regions else None
        held = {buffer.name: regions[turn]} if buffer else {}
        before = layouts[-1] if layouts else {}
        layouts.append(lay_out(launch.kernel, before, chip, wram_ends.get(turn), held))
    return layouts


def _predecessors(launches: Sequence[Launch]) -> Iterator[list[int]]:
    """For each launch, those that can run just before it."""
    last = {turns: number for number, launch in enumerate(launches) for turns in launch.nest}
    for number, launch in enumerate(launches):
        before = [number - 1] if number else []
        begun = launches[number - 1].nest if number else ()
        yield before + [last[turns] for turns in launch.nest if turns not in begun]


def _nested(parts: Sequence[tuple[Launch, Kernel]], depth: int) -> Iterator[Kernel | Repeat]:
    for repeats, inside in itertools.groupby(parts, lambda part: part[0].nest[depth:][:1]):
        if repeats:
            (turns,) = repeats
            yield Repeat(turns.variable, turns.times, tuple(_nested(list(inside), depth + 1)))
        else:
            yield from (kernel for _, kernel in inside)
