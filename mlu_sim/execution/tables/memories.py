"""Where the simulated memories lie in the host's."""

import copy
import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from mlu_sim.dtypes import UINT8, Array, DType
from mlu_sim.execution.tables.calls import FLAGS, LOCAL, NEXT_MEMORY, WORKSPACE, Strided
from mlu_sim.execution.tables.forwarding import Standin
from mlu_sim.execution.tables.selection import Pick, Selection
from mlu_sim.isa.index import Index, Ints, greatest, least, round_up
from mlu_sim.isa.operands import (
    LOCAL_MEMORIES,
    NRAM,
    SRAM,
    WRAM,
    Box,
    Place,
    Tile,
    View,
    dense_strides,
)
from mlu_sim.trace import Region, Scope, covered
from mlu_sim.verifier import Verified
from mlu_sim.verifier.declarations import capacities

ALIGNMENT = 64
# Filters as the product routine wants them, shared by the programs that use them.
_PACKED: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def aligned_zeros(size: int) -> Array:
    room = np.zeros(size + ALIGNMENT, UINT8)
    return room[-room.ctypes.data % ALIGNMENT :][:size]


class _UsedParts:
    """The used parts of a memory, end to end: a vast chip costs the host no more than it uses."""

    def __init__(self, parts: Sequence[Region]) -> None:
        self._starts = [part.start for part in parts]
        *self._places, self.size = accumulate((part.end - part.start for part in parts), initial=0)

    def find(self, offsets: Ints) -> Ints:
        """Where the offsets of one tile fall once the unused parts are left out."""
        part = bisect_right(self._starts, least(offsets)) - 1
        return offsets + (self._places[part] - self._starts[part])


class Memories:
    """The host runs one cluster after another, so LOCAL holds the memories of just one."""

    def __init__(self, verified: Verified, packs_ahead: bool = True) -> None:
        program = verified.program
        self.packs_ahead = packs_ahead
        self.numbers = {name: FLAGS + 1 + i for i, name in enumerate(program.memory_sizes)}
        self.constants = {
            self.numbers[name]: np.require(get(), requirements="C")
            for name, get in program.data.items()
        }
        self.count = FLAGS + 1 + len(self.numbers)
        # A view that moves with a variable is a memory of its own, whose address each run sets.
        self.moving: dict[tuple[str, Index], int] = {}
        self._cluster_size = program.chip.cores_per_cluster
        sites = (site for trace in verified.traces for site in trace.work)
        used = {use.hull for site in sites for use in site.uses}
        has_tables = any(trace.kernel.table for trace in verified.traces)
        if has_tables or any(verified.shaped_by):  # other numbers give other tiles
            room = capacities(program.chip, program.gsram_bytes)
            used = {Region(memory, 0, size) for memory, size in room.items()}
        self._parts = {name: _UsedParts(covered(used, name, ALIGNMENT)) for name in LOCAL_MEMORIES}
        sram, nram, wram = (self._parts[name].size for name in (SRAM, NRAM, WRAM))
        self._starts = {SRAM: 0, NRAM: sram, WRAM: sram + nram}
        self._core_bytes = nram + wram
        self.local_bytes = sram + self._core_bytes * self._cluster_size
        self.workspace_bytes = self.stage_bytes = self.added_bytes = 0
        self.inherited = 0  # of a branch: how many memories were there before it
        self.selection: Selection | None = None
        # By a constant's number and the bytes between its parts: the memory of the first entry.
        self.picked: dict[tuple[int, int], int] = {}

    @property
    def sizes(self) -> tuple[int, int, int]:
        """These grow as kernels are prepared, and a run needs room for the latest."""
        return self.count, self.workspace_bytes, self.stage_bytes

    def branch(self, selection: Selection | None) -> "Memories":
        """For a kernel with a table. What that adds goes when the branch does."""
        branch = copy.copy(self)
        branch.constants, branch.moving, branch.picked = dict(self.constants), {}, {}
        branch.workspace_bytes = branch.stage_bytes = 0
        branch.inherited, branch.selection = self.count, selection
        return branch

    def resolve(self, place: Place, tile: Tile, scope: Scope) -> Strided:
        """The host's operand for `tile`, whose elements are at `place`."""
        shape = tuple(scope.values(tile.shape))
        size = tile.dtype.itemsize
        if isinstance(place, Box):
            whole = self.whole(place.view)
            origin = zip(scope.values(place.origin), whole.strides, strict=True)
            offset = whole.offset + sum(index * stride for index, stride in origin)
            found = Strided(whole.memory, offset, tile.dtype, shape, whole.strides)
            pick = self.selection and self.selection.picks.get(place)
            return self._in_picked_parts(found, pick, scope) if pick else found
        offset = self._starts[place.memory] + self._parts[place.memory].find(
            scope.value(place.offset)
        )
        if place.memory != SRAM:
            offset = offset + scope.instances[1] % self._cluster_size * self._core_bytes
        strides = _in_bytes(place.strides, list(map(greatest, shape)), size)
        return Strided(LOCAL, offset, tile.dtype, shape, strides)

    def _in_picked_parts(self, found: Strided, pick: Pick, scope: Scope) -> Strided:
        """There is a memory for each position in the table."""
        assert self.selection
        stride = found.strides[pick.axis]
        if (found.memory, stride) not in self.picked:
            self.picked[found.memory, stride] = self.count
            self.count += len(self.selection.entries)
        within = found.offset - scope.value(pick.variable) * stride
        offset = within + scope.value(pick.position) * NEXT_MEMORY
        return replace(found, memory=self.picked[found.memory, stride], offset=offset)

    def find(self, standin: Standin, scope: Scope) -> Strided:
        return standin.seen(self.resolve(standin.place, standin.tile, scope))

    def whole(self, view: View) -> Strided:
        strides = _in_bytes(view.strides, view.shape, view.dtype.itemsize)
        return Strided(*self._start_of(view), view.dtype, view.shape, strides)

    def _start_of(self, view: View) -> tuple[int, int]:
        if isinstance(view.offset, int) and view.memory in self.numbers:  # which no stack is
            return self.numbers[view.memory], view.offset
        if (view.memory, view.offset) not in self.moving:
            self.moving[view.memory, view.offset] = self.count
            self.count += 1
        return self.moving[view.memory, view.offset], 0

    def packed(self, key: Hashable, size: int, fill: Callable[[Array], None]) -> int:
        """The number of a new constant memory, which `fill` writes unless it exists already."""
        array = _PACKED.get(key)
        if array is None:
            array = aligned_zeros(size)
            fill(array)
            _PACKED[key] = array
        return self.add(array)

    def add(self, array: Array) -> int:
        """The number of a new constant memory."""
        self.constants[self.count] = array
        self.count += 1
        self.added_bytes += array.nbytes
        return self.count - 1


def _in_bytes(strides: Sequence[int], extents: Sequence[int], size: int) -> tuple[int, ...]:
    return tuple(s * size * (n > 1) for s, n in zip(strides, extents, strict=True))


class Workspace:
    """Hands out room for what the host needs while it runs one instruction."""

    def __init__(self, memories: Memories) -> None:
        self._memories = memories
        self._used = 0

    def take(
        self, dtype: DType, shape: Sequence[Ints], room: Sequence[int] | None = None
    ) -> Strided:
        """A row-major operand, with space for the extents in `room` or its own greatest."""
        extents = room or [greatest(extent) for extent in shape]
        size, *strides = (step * dtype.itemsize for step in dense_strides([1, *extents]))
        taken = Strided(WORKSPACE, self._used, dtype, tuple(shape), tuple(strides))
        self._used += round_up(size, ALIGNMENT)
        self._memories.workspace_bytes = max(self._memories.workspace_bytes, self._used)
        return taken
