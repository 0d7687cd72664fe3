"""A program prepared once for the host, to be run many times and from any thread."""

import itertools
import threading
from collections.abc import Mapping

import numpy as np

from mlu_sim import limits
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.execution.host_kernel import phases_of
from mlu_sim.execution.moves import Moves
from mlu_sim.execution.native.loop_nest import Fault
from mlu_sim.execution.stacks import filters_by_turn, in_turn
from mlu_sim.execution.tables.calls import FLAGS, LOCAL, STAGE, WORKSPACE
from mlu_sim.execution.tables.memories import Memories, aligned_zeros
from mlu_sim.execution.tables.phases import Phase
from mlu_sim.execution.threads import Itinerary, host_threads
from mlu_sim.isa.operands import SCRATCH_MEMORIES
from mlu_sim.isa.program import Buffer, runs_of
from mlu_sim.trace import Trace, check_issued
from mlu_sim.verifier import Verified
from mlu_sim.verifier.declarations import check_arguments


class _Room:
    """The memory that one run borrows: scratch, and for each thread the cluster that it plays."""

    def __init__(self, memories: Memories, sizes: Mapping[str, int]) -> None:
        self._memories = memories
        self.sizes = memories.sizes
        self._arrays = list[Array]()
        self.flags = np.zeros(len(Fault), np.uint8)
        self._shared = np.zeros(memories.count, np.int64)
        self._shared[FLAGS] = self.flags.ctypes.data
        for number, array in memories.constants.items():
            self._shared[number] = array.ctypes.data
        for name in SCRATCH_MEMORIES:
            self._shared[memories.numbers[name]] = self._allocate(sizes[name])
        self._scratch = list(self._arrays)
        self._shared[STAGE] = self._allocate(memories.stage_bytes)
        self._tables: list[Array] = []

    def clear(self) -> None:
        """Nothing passes from one run to the next."""
        for array in self._scratch:
            array.fill(0)

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def _allocate(self, size: int) -> int:
        self._arrays.append(aligned_zeros(size))
        return self._arrays[-1].ctypes.data

    def addresses(self, arrays: Mapping[str, Array], threads: int) -> list[int]:
        """For each thread, where its table of the memories' addresses is."""
        while len(self._tables) < threads:
            table = self._shared.copy()
            table[LOCAL] = self._allocate(self._memories.local_bytes)
            table[WORKSPACE] = self._allocate(self._memories.workspace_bytes)
            self._tables.append(table)
        for (memory, array), table in itertools.product(arrays.items(), self._tables[:threads]):
            table[self._memories.numbers[memory]] = array.ctypes.data
        return [table.ctypes.data for table in self._tables[:threads]]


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
        self._latest: tuple[list[int], Itinerary] | None = None
        self._spare_rooms: list[_Room] = []
        self._lock = threading.Lock()
        self._itinerary_for(self.program.arguments)

    @property
    def host_bytes(self) -> int:
        """Roughly what it holds of the host's memory, besides the program's constants."""
        rooms = sum(room.bytes for room in list(self._spare_rooms))
        return rooms + self._memories.added_bytes + (self._latest[1].bytes if self._latest else 0)

    def _itinerary_for(self, arguments: Mapping[str, int]) -> Itinerary:
        """Only the kernels that a changed parameter shapes are prepared again."""
        shape = [arguments[name] for name in self._shaping]
        if self._latest and self._latest[0] == shape:
            return self._latest[1]
        self._verified = verified = self._verified.with_arguments(arguments)
        check_issued(verified.issued)
        traces = verified.traces
        known, self._phases = self._phases, {}
        filters = [filters_by_turn(trace, verified.program) for trace in traces]
        phases, variables = [], []
        for run, turn in zip(runs_of(verified.program), verified.order.turns.tolist(), strict=True):
            trace, stacks = traces[run.number], filters[run.number]
            key = trace, turn if stacks else None
            if key not in self._phases:
                self._phases[key] = known.get(key) or phases_of(
                    in_turn(trace, stacks, turn), self._memories
                )
            phases += self._phases[key]
            variables += [run.variables] * len(self._phases[key])
        itinerary = Itinerary(phases, Moves(variables, self._memories, verified.program))
        self._latest = shape, itinerary
        return itinerary

    def run(
        self,
        inputs: Mapping[str, Array],
        threads: int | None = None,
        arguments: Mapping[str, int] = {},
    ) -> dict[str, Array]:
        """The outputs by name. Inputs have exactly the declared types and shapes.

        An output that is kept may be among them, and is then changed in place.
        """
        program = self.program.with_arguments(arguments) if arguments else self.program
        check_arguments(program)
        arrays = {buffer.memory: _room_for(buffer, inputs) for buffer in program.outputs}
        for buffer in program.inputs:
            given = inputs.get(buffer.name)
            if given is None or (given.dtype, given.shape) != (buffer.dtype, buffer.shape):
                raise Error(f"The input {buffer.name!r} is {buffer.dtype}{list(buffer.shape)}.")
            arrays[buffer.memory] = np.require(given, requirements="C")
        with self._lock:
            itinerary = self._itinerary_for(program.arguments)
            room = self._spare_rooms.pop() if self._spare_rooms else None
            if room is None or room.sizes != self._memories.sizes:
                room = _Room(self._memories, program.memory_sizes)
            else:
                room.clear()
        threads = min(threads or host_threads(), itinerary.useful_threads)
        itinerary.follow(room.addresses(arrays, threads), room.flags, program.arguments)
        self._spare_rooms.append(room)
        return {buffer.name: arrays[buffer.memory] for buffer in program.outputs}


def _room_for(output: Buffer, inputs: Mapping[str, Array]) -> Array:
    given = inputs.get(output.name) if output.kept else None
    if given is None:
        return np.zeros(output.shape, output.dtype)
    if (given.dtype, given.shape) != (output.dtype, output.shape) or not given.flags.carray:
        raise Error(f"The state {output.name!r} is a writable {output.dtype}{list(output.shape)}.")
    return given
