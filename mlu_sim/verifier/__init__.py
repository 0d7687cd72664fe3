"""Rejects a program that is malformed, overflows a memory, races or deadlocks.

Execution relies on it: a verified program touches only simulated memory, and gives the same
values in every order that its waits allow.
"""

import contextlib
import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from mlu_sim import isa
from mlu_sim.abridging import Budget
from mlu_sim.errors import Error
from mlu_sim.isa.operands import SRAM, View
from mlu_sim.isa.program import Kernel, Program, kernels_in
from mlu_sim.trace import Trace
from mlu_sim.verifier.bounds import check_tile_bounds, check_view, in_all_turns, view_reached
from mlu_sim.verifier.declarations import (
    Extent,
    Reach,
    capacities,
    check_arguments,
    check_declarations,
)
from mlu_sim.verifier.exchanges import check_exchanges, check_sends, footprint_of
from mlu_sim.verifier.forms import form_of, parameters_in
from mlu_sim.verifier.holds import check_holds, holds_tiles
from mlu_sim.verifier.order import order_of
from mlu_sim.verifier.races import Footprint, check_overlap, check_shared, check_tile_races
from mlu_sim.verifier.signatures import check_signature, expect, with_instruction
from mlu_sim.verifier.tables import with_table
from mlu_sim.verifier.written import check_written

BUDGET = Budget(whole=1_000_000, abridged=250_000)


def verify(
    program: Program, budget: Budget | None = BUDGET, like: "Verified | None" = None
) -> "Verified":
    """Of a kernel past the `budget`, only some iterations are checked. A run checks them all.

    The tiles of a kernel are not checked again if the program `like` has one of its form.
    """
    return Verified(program, budget, like)


class Verified:
    """A program that has passed, for its present arguments."""

    def __init__(self, program: Program, budget: Budget | None, like: "Verified | None") -> None:
        check_declarations(program)
        check_sends(program)
        self.program = program
        self.order = order_of(program.body)
        self._budget = budget
        self._kernels = list(kernels_in(program.body))
        self._reach = Reach(program)
        self._remote = {buffer.memory for buffer in program.outputs if buffer.remote}
        self._forms = [form_of(kernel) for kernel, _ in self._kernels]
        # By kernel: the parameters that shape its loops and tiles.
        self.shaped_by = [parameters_in(kernel, program) for kernel, _ in self._kernels]
        self._traces: dict[int, Trace] = {}
        self._footprints: dict[int, Footprint] = {}
        self._loaders: dict[int, set[int]] = {}  # by kernel: those that its held tiles rely on
        self._neighbours = self.order.neighbours
        self._check(range(len(self._kernels)), like._forms_for(self) if like else {})

    def _forms_for(self, other: "Verified") -> dict[Kernel, Trace]:
        """Those of its own that have passed all that they would have to in the other program."""
        ours, theirs = self.program, other.program
        if (ours.chip, ours.cards, self._budget) != (theirs.chip, theirs.cards, other._budget):
            return {}
        changed = dict(ours.arguments.items() ^ theirs.arguments.items())
        room = capacities(theirs.chip, theirs.gsram_bytes)[SRAM]
        wanted = set(other._forms)
        return {
            form: trace
            for form, trace, names in zip(self._forms, self.traces, self.shaped_by, strict=True)
            if form in wanted and names.isdisjoint(changed) and _end_in_sram(trace) <= room
        }

    @property
    def traces(self) -> tuple[Trace, ...]:
        """One for each kernel of the text."""
        return tuple(self._traces.values())

    @cached_property
    def issued(self) -> int:
        """Instructions, over all cores. Abridged loops count with the iterations that they keep."""
        runs = (math.prod(repeat.count for repeat in repeats) for _, repeats in self._kernels)
        each = (trace.length * trace.kernel.cores for trace in self.traces)
        return sum(map(int.__mul__, runs, each))

    def whole(self) -> "Verified":
        """With every iteration of every loop checked."""
        if self._budget is None:
            return self
        twin = self._twin(self.program)
        twin._budget = None
        twin._check([number for number, trace in self._traces.items() if trace.is_abridged])
        return twin

    def with_arguments(self, values: Mapping[str, int]) -> "Verified":
        """Only the kernels that a changed parameter shapes are checked again."""
        program = self.program.with_arguments(values)
        check_arguments(program)
        changed = dict(program.arguments.items() - self.program.arguments.items())
        twin = self._twin(program)
        twin._check([n for n, names in enumerate(self.shaped_by) if not names.isdisjoint(changed)])
        return twin

    def with_entries(self, number: int, values: tuple[int, ...]) -> "Verified":
        """With what a run has found in the table of one kernel."""
        twin = self._twin(self.program)
        kernel, repeats = self._kernels[number]
        twin._kernels, twin._forms = list(self._kernels), list(self._forms)
        twin._kernels[number] = kernel.with_entries(values), repeats
        twin._forms[number] = self._forms[number].with_entries(values)
        twin._check([number])
        return twin

    def on_card(self, card: int) -> "Verified":
        return self._twin(self.program.on_card(card))

    def _twin(self, program: Program) -> "Verified":
        twin = copy.copy(self)
        vars(twin).pop("issued", None)
        twin.program = program
        twin._traces, twin._footprints = dict(self._traces), dict(self._footprints)
        twin._loaders = dict(self._loaders)
        return twin

    def _check(self, numbers: Iterable[int], passed: Mapping[Kernel, Trace] = {}) -> None:
        checked = set()
        # Hashing a form takes long, so each is looked up once.
        models = defaultdict(list, {form: [trace] for form, trace in passed.items()})
        for number in numbers:
            kernel, _ = self._kernels[number]
            with _inside(kernel):
                if known := models[self._forms[number]]:
                    self._traces[number] = known[0].of_same_form(kernel)
                else:
                    self._traces[number] = self._traced(kernel)
                    known.append(self._traces[number])
                self._footprints[number] = self._footprint(number)
            checked.add(number)
        for before, after in self._neighbours:
            if before in checked or after in checked:
                with _inside(self._traces[after].kernel):
                    check_overlap(self._footprints[before], self._footprints[after])
        for number in checked:
            if holds_tiles(self._traces[number]):
                self._loaders[number] = {number}
        for number, loaders in self._loaders.items():
            if not checked.isdisjoint(loaders):
                with _inside(self._traces[number].kernel):
                    self._loaders[number] = check_holds(
                        self.program, self.traces, self.order, number
                    )

    def _traced(self, kernel: Kernel) -> Trace:
        """With all checked that does not depend on where its tensors lie."""
        chip = self.program.chip
        if not 1 <= kernel.cores <= chip.cores:
            raise Error(f"It needs {kernel.cores} cores, and the chip has {chip.cores}.")
        expect(not kernel.table or kernel.table.assumed, "A table has at least one entry.")
        check_exchanges(kernel, self.program.cards)
        trace = Trace(kernel, chip, self.program.arguments, self._budget)
        try:
            return self._checked(trace)
        except Error:
            if not trace.is_abridged:
                raise
        # Its loops may recur with a period that the kept iterations miss.
        return self._checked(Trace(kernel, chip, self.program.arguments))

    def _checked(self, trace: Trace) -> Trace:
        expect(trace.length, "It issues no instruction.")
        room = capacities(trace.chip, self.program.gsram_bytes)
        for site in trace.work:
            try:
                check_signature(site, trace.chip)
                check_tile_bounds(site, room, trace.chip)
            except Error as fault:
                raise with_instruction(fault, site.work) from None
        check_tile_races(trace)
        check_written(trace)
        return trace

    def _footprint(self, number: int) -> Footprint:
        trace, (kernel, repeats) = self._traces[number], self._kernels[number]
        turns = repeats[0].count if repeats else 0
        expect(len(kernel.by_turn) in (0, turns), "It has one name for each turn, or none.")
        ranges = self._reach.ranges(repeats)

        def extent_of(view: View) -> Extent:
            return self._reach.extent_of(view.memory, repeats)

        def exchanged(view: View, writes: bool) -> View:
            expect(writes or view.memory not in self._remote, "A remote output is not read.")
            whole = in_all_turns(view, ranges)
            check_view(whole, writes, extent_of(view))
            return whole

        if trace.exchanges:
            return footprint_of(trace, exchanged)
        views = {}
        for site in trace.work:
            try:
                if view := view_reached(site.work, ranges):
                    expect(view.memory not in self._remote, "Only a send reaches a remote output.")
                    check_view(view, isinstance(site.work, isa.Store), extent_of(view))
                    views[site] = view
            except Error as fault:
                raise with_instruction(fault, site.work) from None
        footprint = check_shared(trace, views)
        if kernel.table:
            return with_table(footprint, kernel.table, trace.sites[0], self.program)
        return footprint


def _end_in_sram(trace: Trace) -> int:
    hulls = (use.hull for site in trace.work for use in site.uses)
    return max((hull.end for hull in hulls if hull.memory == SRAM), default=0)


@contextlib.contextmanager
def _inside(kernel: Kernel) -> Iterator[None]:
    try:
        yield
    except Error as fault:
        raise Error(f"In kernel {kernel.layer!r}: {fault}") from None
