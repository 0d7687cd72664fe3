"""Chooses a kernel's tiling: a shortlist by estimate, then the fastest in the timing model."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.collapse import collapse
from mlu_bridges.kernel.launch import Address, Launch
from mlu_bridges.kernel.templates import template_of
from mlu_bridges.lowering.buffer import buffer
from mlu_bridges.lowering.pipeline import BANKS, pipeline
from mlu_bridges.lowering.program import lower
from mlu_bridges.tiling.cache import remembered
from mlu_bridges.tiling.candidates import fitting_tiles, grids_for
from mlu_bridges.tiling.estimate import Estimate
from mlu_bridges.tiling.tile import Tiling, ends_in_a_sliver, tile
from mlu_sim.chip import Chip
from mlu_sim.isa.index import ceil_div
from mlu_sim.isa.program import Kernel
from mlu_sim.timing.isolated import HeadStart, IsolatedTiming, Loading
from mlu_sim.trace import Trace

_FINALISTS = 3
_CLOSE = 1.08  # the estimate is seldom further off
_LONGEST_TIMED = 8192  # steps over all cores; the estimate is good for long kernels


class Choice(NamedTuple):
    tiling: Tiling
    cycles: float  # as estimated


def best_choice(kernel: ir.Kernel, chip: Chip) -> Choice | None:
    """None if not even single elements fit."""
    template = template_of(kernel)
    shortlist = _shortlist(template, chip)
    return shortlist[_best_rank(template, chip)] if shortlist else None


def estimated_cycles(kernel: ir.Kernel, chip: Chip) -> float:
    """With the best tiling, wherever its tensors are said to lie."""
    return min(
        (own.cycles for own in _shortlist(template_of(collapse(kernel)), chip)), default=np.inf
    )


def timed_cycles(kernel: ir.Kernel, chip: Chip) -> float:
    """The same, but played on an idle chip if it is short enough."""
    return _timed_cycles(template_of(collapse(kernel)), chip)


@remembered
def _timed_cycles(template: ir.Kernel, chip: Chip) -> float:
    choice = best_choice(template, chip)
    if choice is None:
        return np.inf
    if _steps(template, choice.tiling) > _LONGEST_TIMED:
        return choice.cycles
    return _isolated_timing(template, _best_rank(template, chip), chip).cycles


def scheduled(kernel: ir.Kernel, tiling: Tiling) -> ir.Kernel:
    return pipeline(buffer(tile(kernel, tiling)), tiling.single)


def head_start(kernel: ir.Kernel, chip: Chip) -> HeadStart:
    """With its best tiling. A kernel that is too long to time is said to load throughout."""
    return _head_start(template_of(kernel), chip)


@remembered
def _head_start(template: ir.Kernel, chip: Chip) -> HeadStart:
    rank = _best_rank(template, chip)
    tiling, cycles = _shortlist(template, chip)[rank]
    if _steps(template, tiling) > _LONGEST_TIMED:
        return HeadStart(
            int(cycles), int(cycles), early=Loading(0, 0), late=Loading(cycles, cycles)
        )
    return _isolated_timing(template, rank, chip).with_head_start


@remembered
def _best_rank(template: ir.Kernel, chip: Chip) -> int:
    shortlist = _shortlist(template, chip)
    worth_timing = len(shortlist) > 1 and template.axes_with("columns")
    if worth_timing and all(_steps(template, own.tiling) <= _LONGEST_TIMED for own in shortlist):
        return min(
            range(len(shortlist)), key=lambda rank: _isolated_timing(template, rank, chip).cycles
        )
    return 0


def _steps(kernel: ir.Kernel, tiling: Tiling) -> int:
    return math.prod(int(ceil_div(axis.size, tiling.tile[axis.name])) for axis in kernel.axes)


@functools.lru_cache(maxsize=8)
def _isolated_timing(template: ir.Kernel, rank: int, chip: Chip) -> IsolatedTiming:
    """With a tiling of its shortlist."""
    kernel = scheduled(template, _shortlist(template, chip)[rank].tiling)
    addresses = {tensor.name: Address(tensor.memory, 0) for tensor in kernel.tensors}
    arguments = {parameter.name: parameter.high for parameter in kernel.parameters}
    (lowered,) = lower([Launch(kernel, addresses, "", (), arguments)], chip)
    assert isinstance(lowered, Kernel)
    return IsolatedTiming(Trace(lowered, chip))


@remembered
def _shortlist(template: ir.Kernel, chip: Chip) -> list[Choice]:
    """The best first."""
    choices = _estimated(template, chip, fine=False) or _estimated(template, chip, fine=True)
    if not choices or not ends_in_a_sliver(template, choices[0].tiling):
        return choices
    # A core waits longest for its first banks, and a sliver fills one sooner than a full tile.
    tiling, cycles = choices[0]
    turns = range(1, BANKS + 1)
    return choices + [Choice(replace(tiling, rotation=turn), cycles) for turn in turns]


def _estimated(kernel: ir.Kernel, chip: Chip, fine: bool) -> list[Choice]:
    """One for each figure, since equal ones are nearly always one schedule under two names."""
    tiles, count = fitting_tiles(kernel, chip, fine)
    if not count:
        return []
    grids = grids_for(kernel, chip)
    cycles, single = Estimate(kernel, chip, tiles, count).judge(grids)
    close = np.flatnonzero(cycles < cycles.min() * _CLOSE)
    values, firsts = np.unique(cycles.ravel()[close], return_index=True)
    choices = []
    for value, place in zip(values[:_FINALISTS].tolist(), close[firsts], strict=False):
        grid, number = divmod(place, count)
        extents = {name: int(column[number]) for name, column in tiles.items()}
        lean = (n for n, own in single.items() if np.broadcast_to(own, cycles.shape).flat[place])
        choices.append(Choice(Tiling(extents, grids[grid], frozenset(lean)), value))
    return choices
