"""One card's share of a program, prepared once for the host."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mlu_sim import isa
from mlu_sim.dtypes import UINT8, Array
from mlu_sim.execution.host_kernel import phases_of
from mlu_sim.execution.moves import Moves
from mlu_sim.execution.room import Annex, Room
from mlu_sim.execution.scratch import read_unwritten
from mlu_sim.execution.stacks import constant_stacks, filters_by_turn, in_turn, packs_a_filter
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.execution.tables.phases import Phase
from mlu_sim.execution.tables.selection import selection_in
from mlu_sim.execution.threads import Itinerary
from mlu_sim.isa.index import evaluate
from mlu_sim.isa.operands import View
from mlu_sim.isa.program import Run, runs_of
from mlu_sim.trace import Trace, check_issued
from mlu_sim.verifier import Verified


class Meeting(NamedTuple):
    """A card has come to an exchange. The arrays are views of its memory."""

    exchange: isa.Exchange
    source: Array
    out: Array


class _Stop(NamedTuple):
    """One run of a kernel. Native code stops for one that has a table, or exchanges."""

    run: Run
    turn: int


class _Route(NamedTuple):
    shape: list[int]  # the arguments that shape its kernels
    verified: Verified
    legs: Sequence[Itinerary | _Stop]


class _Prepared(NamedTuple):
    """A kernel with a table."""

    itinerary: Itinerary
    branch: Memories


class Card:
    def __init__(self, verified: Verified, packs_ahead: bool) -> None:
        self.program = verified.program
        self._verified = verified
        self._memories = Memories(self._verified, packs_ahead)
        self._shaping = sorted(frozenset().union(*verified.shaped_by))
        self._read_unwritten = read_unwritten(verified)
        self._phases: dict[tuple[Trace, int | None], list[Phase]] = {}
        self._selecting: dict[tuple[int, ...], _Prepared] = {}  # by kernel and turns
        self._latest: _Route | None = None
        self._spare_rooms: list[Room] = []
        self._lock = threading.Lock()
        self._route_for(self.program.arguments)

    @property
    def host_bytes(self) -> int:
        """Roughly what it holds of the host's memory, besides the program's constants."""
        rooms = sum(room.bytes for room in list(self._spare_rooms))
        legs = self._latest.legs if self._latest else ()
        prepared = sum(leg.bytes for leg in legs if isinstance(leg, Itinerary))
        return rooms + self._memories.added_bytes + prepared

    def _route_for(self, arguments: Mapping[str, int]) -> _Route:
        """Only the kernels that a changed parameter shapes are prepared again."""
        shape = [arguments[name] for name in self._shaping]
        if self._latest and self._latest.shape == shape:
            return self._latest
        self._verified = verified = self._verified.with_arguments(arguments)
        check_issued(verified.issued)
        traces, program = verified.traces, verified.program
        known, self._phases = self._phases, {}
        packs_ahead = self._memories.packs_ahead
        filters = [filters_by_turn(trace, program) if packs_ahead else {} for trace in traces]

        def itinerary(stops: Iterable[_Stop]) -> Itinerary:
            phases, variables = [], []
            for run, turn in stops:
                trace, stacks = traces[run.number], filters[run.number]
                key = trace, turn if stacks else None
                if key not in self._phases:
                    self._phases[key] = known.get(key) or phases_of(
                        in_turn(trace, stacks, turn), self._memories
                    )
                phases += self._phases[key]
                variables += [run.variables] * len(self._phases[key])
            return Itinerary(phases, Moves(variables, self._memories, program))

        legs: list[Itinerary | _Stop] = []
        stops = map(_Stop, runs_of(program), verified.order.turns.tolist())
        halts = [bool(trace.kernel.table or trace.kernel.exchanges) for trace in traces]
        for is_halt, group in itertools.groupby(stops, lambda stop: halts[stop.run.number]):
            runs = list(group)
            legs += runs if is_halt else [itinerary(runs)]
        self._latest = _Route(shape, verified, legs)
        return self._latest

    def run(
        self, arrays: Mapping[str, Array], arguments: Mapping[str, int], threads: int
    ) -> Iterator[Meeting | Trace]:
        """On its inputs and outputs by memory. It also gives each kernel as its table made it."""
        with self._lock:
            route = self._route_for(arguments)
            room = self._spare_rooms.pop() if self._spare_rooms else None
            if room is None or room.sizes != self._memories.sizes:
                room = Room(self._memories, self.program.memory_sizes)
            else:
                room.clear(self._read_unwritten)
        room.take_in(arrays)
        memories = {**arrays, **room.scratch}
        for leg in route.legs:
            if isinstance(leg, Itinerary):
                addresses = room.addresses(min(threads, leg.useful_threads))
                leg.follow(addresses, room.flags, arguments)
                continue
            kernel = route.verified.traces[leg.run.number].kernel
            for exchange in kernel.exchanges:
                views = exchange.source, exchange.out
                variables = {**leg.run.variables, **arguments}
                yield Meeting(exchange, *(self._seen(own, variables, memories) for own in views))
            if kernel.table:
                entries = kernel.table.read(self._contents(kernel.table.memory, memories))
                trace, (itinerary, branch) = self._prepared_for(entries, leg, route.verified)
                addresses = room.addresses(min(threads, itinerary.useful_threads))
                annex = Annex(addresses, branch, np.array(entries))
                itinerary.follow(annex.addresses, room.flags, arguments)
                yield trace
        self._spare_rooms.append(room)

    def _contents(self, memory: str, memories: Mapping[str, Array]) -> Array:
        return memories[memory] if memory in memories else self.program.data[memory]()

    def _seen(
        self, view: View, variables: Mapping[str, int], memories: Mapping[str, Array]
    ) -> Array:
        memory = view.memory
        if stack := next((own for own in self.program.stacks if own.memory == memory), None):
            memory = stack.members[variables[stack.variable]]
        contents = self._contents(memory, memories).reshape(-1).view(UINT8)
        strides = [stride * view.dtype.itemsize for stride in view.strides]
        offset = int(evaluate(view.offset, variables))
        return np.ndarray(view.shape, view.dtype, contents, offset, strides)

    def _prepared_for(
        self, entries: tuple[int, ...], stop: _Stop, verified: Verified
    ) -> tuple[Trace, _Prepared]:
        """Entries may be anything, so it is verified again unless they only pick other parts."""
        number, program = stop.run.number, verified.program
        place = number, *stop.run.variables.values()
        known = self._selecting.get(place)
        if known and known.branch.selection and known.branch.selection.serves(np.array(entries)):
            kernel = verified.traces[number].kernel.with_entries(entries)
            return Trace(kernel, program.chip, program.arguments), known
        trace = verified.with_entries(number, entries).traces[number]
        on_members = in_turn(trace, constant_stacks(trace, program), stop.turn)
        may_recur = not (verified.shaped_by[number] or packs_a_filter(trace))
        with self._lock:
            branch = self._memories.branch(
                selection_in(on_members, program.data) if may_recur else None
            )
        phases = phases_of(on_members, branch)
        moves = Moves([stop.run.variables] * len(phases), branch, self.program)
        prepared = _Prepared(Itinerary(phases, moves), branch)
        if branch.selection:
            self._selecting[place] = prepared
        return trace, prepared
