"""The host's memory that one run borrows: scratch, and for each thread the cluster it plays."""

from collections.abc import Iterable, Mapping

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.execution.native.faults import Fault
from mlu_sim.execution.tables.calls import FLAGS, LOCAL, STAGE, WORKSPACE
from mlu_sim.execution.tables.memories import Memories, aligned_zeros
from mlu_sim.isa.operands import SCRATCH_MEMORIES
from mlu_sim.trace import Region


class Room:
    def __init__(self, memories: Memories, sizes: Mapping[str, int]) -> None:
        self._memories = memories
        self.sizes = memories.sizes
        self._arrays = list[Array]()
        self.flags = np.zeros(len(Fault), np.uint8)
        self._shared = np.zeros(memories.count, np.int64)
        self._shared[FLAGS] = self.flags.ctypes.data
        for number, array in memories.constants.items():
            self._shared[number] = array.ctypes.data
        self.scratch = {name: self._allocate(sizes[name]) for name in SCRATCH_MEMORIES}
        for name, array in self.scratch.items():
            self._shared[memories.numbers[name]] = array.ctypes.data
        self._shared[STAGE] = self._allocate(memories.stage_bytes).ctypes.data
        self._tables: list[Array] = []

    def clear(self, regions: Iterable[Region]) -> None:
        """Nothing passes from one run to the next."""
        for region in regions:
            self.scratch[region.memory][region.start : region.end] = 0

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def _allocate(self, size: int) -> Array:
        self._arrays.append(aligned_zeros(size))
        return self._arrays[-1]

    def take_in(self, arrays: Mapping[str, Array]) -> None:
        """The inputs and outputs of a run, by memory."""
        for memory, array in arrays.items():
            number, address = self._memories.numbers[memory], array.ctypes.data
            for table in (self._shared, *self._tables):
                table[number] = address

    def addresses(self, threads: int) -> list[Array]:
        """For each thread, where each memory is."""
        while len(self._tables) < threads:
            table = self._shared.copy()
            table[LOCAL] = self._allocate(self._memories.local_bytes).ctypes.data
            table[WORKSPACE] = self._allocate(self._memories.workspace_bytes).ctypes.data
            self._tables.append(table)
        return self._tables[:threads]


class Annex:
    """What a branch of the memories needs beside a room, for as long as this is kept."""

    def __init__(self, addresses: list[Array], branch: Memories, entries: Array) -> None:
        self._stage = aligned_zeros(branch.stage_bytes)
        self._workspaces = [aligned_zeros(branch.workspace_bytes) for _ in addresses]
        self.addresses = [np.zeros(branch.count, np.int64) for _ in addresses]
        shared = min(len(addresses[0]), branch.inherited)
        for table, known, workspace in zip(
            self.addresses, addresses, self._workspaces, strict=True
        ):
            table[:shared] = known[:shared]
            table[[STAGE, WORKSPACE]] = self._stage.ctypes.data, workspace.ctypes.data
            for number in filter(branch.constants.__contains__, range(shared, branch.count)):
                table[number] = branch.constants[number].ctypes.data
            for (constant, stride), first in branch.picked.items():
                table[first : first + len(entries)] = table[constant] + entries * stride
