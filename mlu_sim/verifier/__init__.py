"""Rejects a program that is malformed, overflows a memory, races or deadlocks.

Execution relies on it: a verified program touches only simulated memory, and gives the same
values in every order that its waits allow.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlu_sim import limits
from mlu_sim.errors import Error
from mlu_sim.isa.program import Kernel, Program, Repeat, Run, kernels_in, runs_of
from mlu_sim.isa.text import spell_instruction
from mlu_sim.trace import Site, Trace, check_issued
from mlu_sim.verifier.bounds import check_declarations, check_tile_bounds, check_view, view_reached
from mlu_sim.verifier.forms import form_of
from mlu_sim.verifier.holds import check_holds, holds_tiles
from mlu_sim.verifier.races import Footprint, check_overlap, check_shared, check_tile_races
from mlu_sim.verifier.signatures import check_signature, expect
from mlu_sim.verifier.written import check_written


@dataclass(frozen=True)
class Verified:
    program: Program
    traces: tuple[Trace, ...]  # one for each kernel of the text
    runs: tuple[Run, ...]
    issued: int  # instructions, over all cores


def verify(program: Program) -> Verified:
    check_declarations(program)
    verifier = _Verifier(program)
    for kernel, repeats in kernels_in(program.body):
        with _inside(kernel):
            verifier.check(kernel, repeats)
    runs = tuple(runs_of(program.body))
    for before, after in dict.fromkeys(itertools.pairwise(run.number for run in runs)):
        with _inside(verifier.traces[after].kernel):
            check_overlap(verifier.footprints[before], verifier.footprints[after])
    in_turn = [verifier.traces[run.number] for run in runs]
    holding = set(filter(holds_tiles, verifier.traces))
    for turn, trace in enumerate(in_turn):
        if trace in holding:
            with _inside(trace.kernel):
                check_holds(program, in_turn, turn)
    return Verified(program, tuple(verifier.traces), runs, verifier.issued)


class _Verifier:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.traces: list[Trace] = []
        self.footprints: list[Footprint] = []
        self._sizes = program.memory_sizes
        self._by_form: dict[Kernel, Trace] = {}
        self.issued = self._steps = self._runs = 0

    def check(self, kernel: Kernel, repeats: Sequence[Repeat]) -> None:
        trace = self._trace(kernel)
        views = {}
        for site in trace.work:
            with _at(site):
                if view := view_reached(site.work, repeats):
                    check_view(site.work, view, self.program, self._sizes)
                    views[site] = view
        self.footprints.append(check_shared(trace, views))
        self.traces.append(trace)
        runs = math.prod(repeat.count for repeat in repeats)
        self._runs += runs
        self._steps += runs * trace.length
        self.issued += runs * trace.length * kernel.cores
        if self._steps > limits.ESTIMATED_STEPS:
            check_issued(self.issued)
        check_issued(self.issued, limits.ESTIMATED_INSTRUCTIONS)
        expect(self._runs <= limits.KERNEL_RUNS, f"At most {limits.KERNEL_RUNS:,} kernels run.")

    def _trace(self, kernel: Kernel) -> Trace:
        """With all checked that does not depend on where its tensors lie."""
        form = form_of(kernel)
        if known := self._by_form.get(form):
            return known.of_same_form(kernel)
        chip = self.program.chip
        if not 1 <= kernel.cores <= chip.cores:
            raise Error(f"It needs {kernel.cores} cores, and the chip has {chip.cores}.")
        trace = Trace(kernel, chip)
        expect(trace.length, "It issues no instruction.")
        for site in trace.work:
            with _at(site):
                check_signature(site.work, site.scope, chip)
                check_tile_bounds(site, self.program)
        check_tile_races(trace)
        check_written(trace)
        self._by_form[form] = trace
        return trace


@contextlib.contextmanager
def _inside(kernel: Kernel) -> Iterator[None]:
    try:
        yield
    except Error as fault:
        raise Error(f"In kernel {kernel.layer!r}: {fault}") from None


@contextlib.contextmanager
def _at(site: Site) -> Iterator[None]:
    try:
        yield
    except Error as fault:
        raise Error(f"{fault} The instruction is: {spell_instruction(site.work)}") from None
