"""Times a program, and sums up each kernel."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.formats import product_format
from mlu_sim.isa.index import evaluate
from mlu_sim.timing.course import Course, course_of
from mlu_sim.timing.prices import Prices, Usage, performers
from mlu_sim.timing.streams import Player, cell_times
from mlu_sim.trace import Trace, check_issued
from mlu_sim.verifier import Verified


@dataclass(frozen=True)
class KernelTiming:
    """Of a kernel. One that serves another layer in each turn of a repeat has one for each."""

    layer: str
    ops: tuple[str, ...]
    runs: int
    cycles: int  # from the end of the kernel before to the end of this one, over all runs
    usage: Usage  # in each run
    macs: Counter[str]  # the useful ones, over all runs
    memory_used: dict[str, int]
    cores: int


class Activity(NamedTuple):
    """The instances of one instruction in time."""

    layer: str
    mnemonic: str
    queue: isa.Queue
    cores: Array
    starts: Array
    ends: Array


@dataclass(frozen=True, eq=False)
class Timing:
    verified: Verified
    chip: Chip
    durations: Array  # of each run, from the end of the one before
    prices: Sequence[Prices] = field(repr=False)  # by kernel
    player: Player = field(repr=False)
    launches: int = 1  # the other figures are over all of them, but for `durations` and `ends`
    readings: Sequence[Trace] = field(default=(), repr=False)  # as a run has noted them

    @cached_property
    def course(self) -> Course:
        return course_of(self.verified, self.readings)

    @cached_property
    def assumes_tables(self) -> bool:
        return not self.readings and any(trace.kernel.table for trace in self.course.traces)

    def repeated(self, count: int) -> Timing:
        """Of the program when it is launched so many times."""
        return self if count == 1 else replace(self, launches=count)

    @cached_property
    def cycles(self) -> int:
        return int(self.durations.sum()) * self.launches

    @cached_property
    def ends(self) -> list[int]:
        """Of each run."""
        return list(self.durations.cumsum().tolist())

    @cached_property
    def entries(self) -> Array:
        """For each run, its place among the `kernels`."""
        order = self.course.order
        counts = np.array([len(trace.kernel.by_turn) for trace in self.course.traces], np.int64)
        firsts = np.cumsum(counts.clip(1)) - counts.clip(1)
        return np.asarray(firsts[order.kernels] + order.turns * (counts > 0)[order.kernels])

    @cached_property
    def of_the_text(self) -> list[KernelTiming]:
        """One for each kernel of the program, over all its turns."""
        numbers = self.course.order.kernels
        runs, cycles = self._sums(numbers)
        found = []
        for trace, prices, count, taken in zip(
            self.course.traces, self.prices, runs, cycles, strict=True
        ):
            kernel, useful = trace.kernel, self._useful_macs(trace, prices.usage)
            macs = Counter({name: count * each for name, each in useful.items()})
            figures = count, taken, prices.usage, macs, prices.memory_used, kernel.cores
            found.append(KernelTiming(kernel.layer, kernel.ops, *figures))
        return found

    @cached_property
    def kernels(self) -> tuple[KernelTiming, ...]:
        totals = zip(*self._sums(self.entries), strict=True)
        found = []
        for trace, whole in zip(self.course.traces, self.of_the_text, strict=True):
            layers = trace.kernel.by_turn or [whole.layer]
            macs = Counter({name: count // len(layers) for name, count in whole.macs.items()})
            rest = whole.usage, macs, whole.memory_used, whole.cores
            for layer, (runs, cycles) in zip(layers, totals, strict=False):
                found.append(KernelTiming(layer, whole.ops, runs, cycles, *rest))
        return tuple(found)

    def _sums(self, owners: Array) -> tuple[list[int], list[int]]:
        """The runs and the cycles of each owner, from that of each run."""
        runs = np.bincount(owners) * self.launches
        cycles = np.zeros_like(runs)
        np.add.at(cycles, owners, self.durations * self.launches)
        return runs.tolist(), cycles.tolist()

    @cached_property
    def macs(self) -> Counter[str]:
        """The useful ones."""
        return sum((kernel.macs for kernel in self.of_the_text), Counter())

    def _useful_macs(self, trace: Trace, usage: Usage) -> dict[str, int]:
        """In one run. What an abridged kernel issues is itself an estimate, and so no limit."""
        issued, declared = usage.macs.total(), trace.kernel.useful_macs
        useful = issued if declared is None else evaluate(declared, self.verified.program.arguments)
        if not issued:
            return {name: max(int(useful), 0) for name in _formats_summed(trace) if useful}
        useful = max(int(useful if trace.is_abridged else min(useful, issued)), 0)
        return {name: count * useful // issued for name, count in usage.macs.items()}

    @cached_property
    def least_bytes(self) -> int:
        """Of the inputs, outputs and constants. A table counts with the rows that are gathered."""
        program = self.verified.program
        runs = np.bincount(self.course.order.kernels).tolist()
        copied: Counter[str] = Counter()
        for trace, prices, count in zip(self.course.traces, self.prices, runs, strict=True):
            for site in trace.work:
                if box := isa.box_of(site.work):
                    copied[box.view.memory] += count * prices.copied.get(site.number, 0)
        for stack in program.stacks:
            copied.update(dict.fromkeys(stack.members, copied[stack.memory] // len(stack.members)))
        needed = (min(program.useful_bytes(own), copied[own.memory]) for own in program.buffers)
        return sum(needed) * self.launches

    @property
    def least_cycles(self) -> int:
        """What no schedule can beat: the useful MACs at peak, or those bytes at DRAM's."""
        at_peak = self.chip.cycles_at_peak(self.macs)
        return math.ceil(max(at_peak, self.least_bytes / self.chip.dram.bytes_per_cycle))

    def activities(self) -> Iterator[Activity]:
        """When each instruction held its queue. This is large, so it is played anew, not kept."""
        check_issued(self.verified.issued * self.launches)
        verified = self.verified.whole()
        check_issued(verified.issued * self.launches)
        traces, order = course_of(verified, self.readings)
        prices = _prices(traces, self.chip, {})
        numbers = order.kernels.tolist()
        times = list(cell_times([prices[number] for number in numbers]))
        delays = np.arange(self.launches) * int(self.durations.sum()) + self.chip.launch_cycles
        for entry, kernel in enumerate(self.kernels):
            runs = np.flatnonzero(self.entries == entry).tolist()
            number = numbers[runs[0]]
            trace, latency = traces[number], prices[number].latency
            starts, ends = (np.stack([times[run][side] for run in runs]) for side in range(2))
            for site in (
                site for site in trace.sites if not isinstance(site.instruction, isa.Sync)
            ):
                steps, cores = performers(trace, site)
                once = starts[:, steps, cores], ends[:, steps, cores] - latency[steps]
                span = (np.add.outer(delays, moments).ravel() for moments in once)
                cores = np.tile(cores, self.launches * len(runs))
                what = isa.mnemonic_of(site.instruction), site.queue
                yield Activity(kernel.layer, *what, cores, *span)


def _formats_summed(trace: Trace) -> list[str]:
    """That of the first sum of products on the vector unit, if the matrix unit has it too."""
    sums = (site.work for site in trace.work if isinstance(site.work, isa.Reduce))
    formats = (
        product_format(*(x.dtype for x in own.inputs)) for own in sums if len(own.inputs) == 2
    )
    return [own.name for own in formats if own and trace.chip.rate(own)][:1]


def measure(
    verified: Verified,
    chip: Chip | None = None,
    like: Timing | None = None,
    readings: Sequence[Trace] = (),
) -> Timing:
    """Another `chip` than the program's may differ in its speeds, but not in its sizes.

    `like` is a timing on that chip of a similar program. What they share is not played again.
    Without the `readings` of a run, the tables hold what the program assumes.
    """
    chip = chip or verified.program.chip
    traces, order = course_of(verified, readings)
    known = {prices.trace: prices for prices in like.prices} if like else {}
    prices = _prices(traces, chip, known)
    if like and prices == like.prices and np.array_equal(order.kernels, like.course.order.kernels):
        return replace(like, verified=verified, launches=1, readings=readings)
    player = like.player.for_only(prices) if like else Player()
    durations = player.durations([prices[number] for number in order.kernels.tolist()])
    durations[:1] += chip.launch_cycles
    return Timing(verified, chip, durations, prices, player, readings=readings)


def _prices(traces: Sequence[Trace], chip: Chip, known: Mapping[Trace, Prices]) -> list[Prices]:
    models = dict.fromkeys(trace.model for trace in traces)
    by_model = {model: known.get(model) or Prices(model, chip) for model in models}
    return [by_model[trace.model] for trace in traces]
