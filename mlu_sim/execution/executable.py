"""A program prepared once for the host, to be run many times and from any thread."""

import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mlu_sim import limits
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.execution.host_kernel import phases_of
from mlu_sim.execution.moves import Moves
from mlu_sim.execution.room import Annex, Room
from mlu_sim.execution.stacks import filters_by_turn, in_turn
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.execution.tables.phases import Phase
from mlu_sim.execution.threads import Itinerary, host_threads
from mlu_sim.isa.program import Buffer, Run, runs_of
from mlu_sim.trace import Trace, check_issued
from mlu_sim.verifier import Verified
from mlu_sim.verifier.declarations import check_arguments

Readings: TypeAlias = tuple[Trace, ...]  # each run of a kernel with a table, as it turned out


class Ran(NamedTuple):
    outputs: dict[str, Array]  # by name
    readings: Readings


class _Stop(NamedTuple):
    """One run of a kernel. With a table, it can be prepared only when its time has come."""

    run: Run
    turn: int


class _Route(NamedTuple):
    shape: list[int]  # the arguments that shape its kernels
    verified: Verified
    legs: Sequence[Itinerary | _Stop]


class Executable:
    def __init__(self, verified: Verified) -> None:
        self.program = verified.program
        if sum(self.program.memory_sizes.values()) > limits.MEMORY_BYTES:
            raise Error(f"A run needs more DRAM than the limit of {limits.MEMORY_BYTES >> 30} GiB.")
        check_issued(verified.issued)
        self._verified = verified.whole()
        self._memories = Memories(self._verified)
        self._shaping = sorted(frozenset().union(*verified.shaped_by))
        self._phases: dict[tuple[Trace, int | None], list[Phase]] = {}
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
        filters = [filters_by_turn(trace, program) for trace in traces]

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
        tables = [trace.kernel.table for trace in traces]
        for table, group in itertools.groupby(stops, lambda stop: tables[stop.run.number]):
            runs = list(group)
            legs += runs if table else [itinerary(runs)]
        self._latest = _Route(shape, verified, legs)
        return self._latest

    def run(
        self,
        inputs: Mapping[str, Array],
        threads: int | None = None,
        arguments: Mapping[str, int] = {},
    ) -> dict[str, Array]:
        """The outputs by name. Inputs have exactly the declared types and shapes.

        An output that is kept may be among them, and is then changed in place.
        """
        return self.run_noting(inputs, threads, arguments).outputs

    def run_noting(
        self,
        inputs: Mapping[str, Array],
        threads: int | None = None,
        arguments: Mapping[str, int] = {},
    ) -> Ran:
        """The same, with what timing needs to know of this run."""
        program = self.program.with_arguments(arguments) if arguments else self.program
        check_arguments(program)
        arrays = {buffer.memory: _room_for(buffer, inputs) for buffer in program.outputs}
        for buffer in program.inputs:
            given = inputs.get(buffer.name)
            if given is None or (given.dtype, given.shape) != (buffer.dtype, buffer.shape):
                raise Error(f"The input {buffer.name!r} is {buffer.dtype}{list(buffer.shape)}.")
            arrays[buffer.memory] = np.require(given, requirements="C")
        with self._lock:
            route = self._route_for(program.arguments)
            room = self._spare_rooms.pop() if self._spare_rooms else None
            if room is None or room.sizes != self._memories.sizes:
                room = Room(self._memories, program.memory_sizes)
            else:
                room.clear()
        threads = threads or host_threads()
        readings = []
        for leg in route.legs:
            if isinstance(leg, Itinerary):
                addresses = room.addresses(arrays, min(threads, leg.useful_threads))
                leg.follow(addresses, room.flags, program.arguments)
                continue
            readings.append(self._as_read(route.verified, leg.run, arrays | room.scratch))
            itinerary, branch = self._prepared_once(readings[-1], leg)
            annex = Annex(room.addresses(arrays, min(threads, itinerary.useful_threads)), branch)
            itinerary.follow(annex.addresses, room.flags, program.arguments)
        self._spare_rooms.append(room)
        outputs = {buffer.name: arrays[buffer.memory] for buffer in program.outputs}
        return Ran(outputs, tuple(readings))

    def _as_read(self, verified: Verified, run: Run, arrays: Mapping[str, Array]) -> Trace:
        """It is verified again, since the entries may be anything."""
        table = verified.traces[run.number].kernel.table
        assert table
        memory = (
            arrays[table.memory] if table.memory in arrays else self.program.data[table.memory]()
        )
        return verified.with_entries(run.number, table.read(memory)).traces[run.number]

    def _prepared_once(self, trace: Trace, stop: _Stop) -> tuple[Itinerary, Memories]:
        with self._lock:
            branch = self._memories.branch()
        phases = phases_of(in_turn(trace, filters_by_turn(trace, self.program), stop.turn), branch)
        moves = Moves([stop.run.variables] * len(phases), branch, self.program)
        return Itinerary(phases, moves), branch


def _room_for(output: Buffer, inputs: Mapping[str, Array]) -> Array:
    given = inputs.get(output.name) if output.kept else None
    if given is None:
        return np.zeros(output.shape, output.dtype)
    if (given.dtype, given.shape) != (output.dtype, output.shape) or not given.flags.carray:
        raise Error(f"The state {output.name!r} is a writable {output.dtype}{list(output.shape)}.")
    return given
