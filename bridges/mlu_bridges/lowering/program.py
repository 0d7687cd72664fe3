"""Lowers launches one after another, and puts those that repeat into their repeats."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlu_bridges.kernel.launch import Launch
from mlu_bridges.lowering.emit import emit
from mlu_bridges.lowering.layout import Layout, early_buffers, lay_out
from mlu_bridges.lowering.synchronize import synchronize
from mlu_sim.chip import Chip
from mlu_sim.isa.program import Kernel, Repeat


def lower(launches: Sequence[Launch], chip: Chip) -> tuple[Kernel | Repeat, ...]:
    """Their kernels have been through `pipeline`."""
    layouts: list[Layout] = []
    for launch in launches:
        layouts.append(lay_out(launch.kernel, layouts[-1] if layouts else {}, chip))
    kernels = []
    for launch, layout, before in zip(launches, layouts, _predecessors(launches), strict=True):
        early = early_buffers(launch.kernel, layout, [layouts[number] for number in before])
        kernels.append(emit(replace(launch, kernel=synchronize(launch.kernel, early)), layout))
    return tuple(_nested(list(zip(launches, kernels, strict=True)), depth=0))


def _predecessors(launches: Sequence[Launch]) -> Iterator[list[int]]:
    """For each launch, those that can run just before it."""
    last = {turns: number for number, launch in enumerate(launches) for turns in launch.repeats}
    for number, launch in enumerate(launches):
        before = [number - 1] if number else []
        begun = launches[number - 1].repeats if number else ()
        yield before + [last[turns] for turns in launch.repeats if turns not in begun]


def _nested(parts: Sequence[tuple[Launch, Kernel]], depth: int) -> Iterator[Kernel | Repeat]:
    for repeats, inside in itertools.groupby(parts, lambda part: part[0].repeats[depth:][:1]):
        if repeats:
            (turns,) = repeats
            yield Repeat(turns.variable, turns.times, tuple(_nested(list(inside), depth + 1)))
        else:
            yield from (kernel for _, kernel in inside)
