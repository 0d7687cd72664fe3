"""Lowers launches one after another, and puts those that repeat into their repeats."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from mlu_bridges.kernel.launch import Launch
from mlu_bridges.lowering.emit import emit
from mlu_bridges.lowering.first_tile import FirstTile, first_load
from mlu_bridges.lowering.layout import Layout, early_buffers, held_buffer, lay_out
from mlu_bridges.lowering.prefetch import Prefetch, slices_of, with_prefetches
from mlu_bridges.lowering.synchronize import synchronize
from mlu_sim.chip import Chip
from mlu_sim.isa.program import Kernel, Repeat


def lower(
    launches: Sequence[Launch],
    chip: Chip,
    prefetches: Sequence[Prefetch] = (),
    first_tiles: Sequence[FirstTile] = (),
) -> tuple[Kernel | Repeat, ...]:
    """Their kernels have been through `pipeline`."""
    predecessors = list(_predecessors(launches))
    # By holder: the launches that run while its first tile arrives.
    passed = {
        own.holder: [*predecessors[own.loader], *range(own.loader, own.holder)]
        for own in first_tiles
    }
    layouts = _layouts(launches, chip, prefetches, passed)
    kernels = []
    for launch, layout, before in zip(launches, layouts, predecessors, strict=True):
        early = early_buffers(launch.kernel, layout, [layouts[number] for number in before])
        ordered = synchronize(
            launch.kernel, () if launch.loads_late else early, not launch.overlaps
        )
        kernels.append(emit(launch, ordered.body, layout))
    wanted: defaultdict[int, list[Kernel]] = defaultdict(list)
    for loader, holder, buffer in first_tiles:
        others = [layouts[number] for number in passed[holder] if number != holder]
        is_clear = buffer in early_buffers(launches[holder].kernel, layouts[holder], others)
        moved = first_load(kernels[holder].body, layouts[holder][buffer])
        if moved and is_clear and holder not in passed[holder]:
            wanted[loader].append(replace(kernels[holder], body=moved.ahead))
            kernels[holder] = replace(kernels[holder], body=moved.rest)
    for prefetch in prefetches:
        for loader, positions in prefetch.slices.items():
            wanted[loader].append(slices_of(kernels[prefetch.holder], positions))
    for loader, parts in wanted.items():
        kernels[loader] = with_prefetches(kernels[loader], parts)
    return tuple(_nested(list(zip(launches, kernels, strict=True)), depth=0))


def _layouts(
    launches: Sequence[Launch],
    chip: Chip,
    prefetches: Sequence[Prefetch],
    passed: Mapping[int, Sequence[int]],
) -> list[Layout]:
    wram_ends: dict[int, int] = {}
    for prefetch in sorted(prefetches, key=lambda own: -own.region.start):
        wram_ends |= dict.fromkeys(prefetch.turns, prefetch.region.start)
    regions = {prefetch.holder: prefetch.region for prefetch in prefetches}
    layouts: list[Layout] = []
    for turn, launch in enumerate(launches):
        buffer = held_buffer(launch.kernel) if turn in regions else None
        held = {buffer.name: regions[turn]} if buffer else {}
        # The last kernel of a block runs while the first tile of the next turn arrives.
        beside = [*passed.get(turn, ()), *(other for other in passed if turn in passed[other])]
        others = [layouts[number] for number in beside if number < turn]
        before = layouts[-1] if layouts else {}
        layouts.append(lay_out(launch.kernel, before, others, chip, wram_ends.get(turn), held))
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
