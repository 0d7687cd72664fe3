"""A program prepared once for the host, to be run many times and from any thread."""

import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.execution.calls import FLAGS, LOCAL, WORKSPACE, tabulate
from mlu_sim.execution.forwarding import forward
from mlu_sim.execution.lowering import lower
from mlu_sim.execution.memories import Memories, aligned_zeros
from mlu_sim.execution.native.jit import drive
from mlu_sim.execution.native.loop_nest import Fault
from mlu_sim.index import greatest
from mlu_sim.isa import tiles_of
from mlu_sim.operands import SCRATCH_MEMORIES
from mlu_sim.trace import Trace
from mlu_sim.verifier import Verified

_FAULTS = {
    Fault.FLOAT16_OVERFLOW: "A value in or after {!r} overflows float16, whose largest is 65504.",
    Fault.BAD_INDEX: "An index in {!r} is out of range.",
}
# Below this many elements, waking another thread takes longer than the kernel.
_WORTH_SHARING = 200_000


@dataclass(frozen=True)
class _Kernel:
    layer: str
    table: Array
    order: Array  # where each row starts, cluster after cluster
    cluster_starts: Array  # positions in `order`, with its length last
    heavy: bool


def host_threads() -> int:
    """LITE_MLU_THREADS, or all the processors that this process may use."""
    chosen = os.environ.get("LITE_MLU_THREADS", "")
    if chosen and not (chosen.isdecimal() and int(chosen)):
        raise Error(f"LITE_MLU_THREADS is {chosen!r}, not a positive number.")
    if chosen:
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _helpers(_process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="mlu_sim")


class Executable:
    def __init__(self, verified: Verified) -> None:
        self.program = verified.program
        self._memories = Memories(verified)
        self._kernels = [_prepare(trace, self._memories) for trace in verified.traces]
        self._spare_rooms: list[dict[tuple[int, int], Array]] = []

    @property
    def host_bytes(self) -> int:
        """Roughly what it holds of the host's memory, besides the program's constants."""
        rooms = sum(room.nbytes for rooms in list(self._spare_rooms) for room in rooms.values())
        return rooms + self._memories.packed_bytes + sum(k.table.nbytes for k in self._kernels)

    def run(self, inputs: Mapping[str, Array], threads: int | None = None) -> dict[str, Array]:
        """The outputs by name. Inputs have exactly the declared types and shapes."""
        program, memories = self.program, self._memories
        arrays = dict(memories.constants)
        for buffer in program.inputs:
            given = inputs.get(buffer.name)
            if given is None or (given.dtype, given.shape) != (buffer.dtype, buffer.shape):
                raise Error(f"The input {buffer.name!r} is {buffer.dtype}{list(buffer.shape)}.")
            arrays[memories.numbers[buffer.memory]] = np.require(given, requirements="C")
        outputs = {buffer: np.zeros(buffer.shape, buffer.dtype) for buffer in program.outputs}
        arrays |= {memories.numbers[buffer.memory]: array for buffer, array in outputs.items()}
        arrays[FLAGS] = np.zeros(len(Fault), np.uint8)
        try:
            rooms = self._spare_rooms.pop()
        except IndexError:
            rooms = {}
        count = min(threads or host_threads(), program.chip.clusters)
        addresses = [self._addresses(arrays, rooms, thread) for thread in range(count)]
        for kernel in self._kernels:
            _run_kernel(kernel, addresses)
            if arrays[FLAGS].any():
                raise Error(_FAULTS[Fault(int(arrays[FLAGS].argmax()))].format(kernel.layer))
        self._spare_rooms.append(rooms)
        return {buffer.name: array for buffer, array in outputs.items()}

    def _addresses(
        self, arrays: dict[int, Array], rooms: dict[tuple[int, int], Array], thread: int
    ) -> Array:
        """One thread's table of memories. Scratch is shared, and the rest of `rooms` its own."""
        memories, sizes = self._memories, self.program.memory_sizes
        wanted = {(memories.numbers[name], 0): sizes[name] for name in SCRATCH_MEMORIES}
        wanted |= {(LOCAL, thread): memories.local_bytes}
        wanted |= {(WORKSPACE, thread): memories.workspace_bytes}
        addresses = np.zeros(memories.count, np.int64)
        for key, size in wanted.items():
            if key not in rooms:
                rooms[key] = aligned_zeros(size)
            addresses[key[0]] = rooms[key].ctypes.data
        for number, array in arrays.items():
            addresses[number] = array.ctypes.data
        return addresses


def _run_kernel(kernel: _Kernel, addresses: Sequence[Array]) -> None:
    clusters = len(kernel.cluster_starts) - 1
    count = min(len(addresses), clusters) if kernel.heavy else 1
    if count <= 1:
        drive(kernel.table, kernel.order, addresses[0])
        return
    edges = [kernel.cluster_starts[clusters * i // count] for i in range(count + 1)]
    own, *shares = (kernel.order[start:stop] for start, stop in itertools.pairwise(edges))
    futures = []
    try:
        for share, table in zip(shares, addresses[1:], strict=False):
            futures.append(_helpers(os.getpid()).submit(drive, kernel.table, share, table))
        drive(kernel.table, own, addresses[0])
    finally:
        _outlast(futures)


def _outlast(futures: list[Future[None]]) -> None:
    """Wait for the helpers even through Ctrl-C: they write to memory that the caller frees."""
    try:
        wait(futures)
    except KeyboardInterrupt:
        _outlast(futures)
        raise


def _prepare(trace: Trace, memories: Memories) -> _Kernel:
    """The cores of a cluster take each step together, which is an order that the waits allow."""
    forwarding, none = forward(trace), np.zeros(0, np.int64)
    tables, starts, steps, cores = [none], [none], [none], [none]
    filled = elements = 0
    for site in (site for site in trace.work if site not in forwarding.skipped):
        first_steps, site_cores = site.scope.instances
        for call in lower(site, forwarding, memories):
            call = call._replace(wanted=call.wanted & trace.performed(site))
            rows, chosen = tabulate(call, len(site_cores))
            tables.append(rows.ravel())
            starts.append(filled + np.arange(len(rows)) * rows.shape[1])
            steps.append(first_steps[chosen] + site.position)
            cores.append(site_cores[chosen])
            filled += rows.size
        touched = (site.scope.span(tile) for tile in tiles_of(site.work))
        elements += len(site_cores) * sum(greatest(end - start) for start, end in touched) // 4
    core = np.concatenate(cores)
    cluster = core // trace.chip.cores_per_cluster
    order = np.lexsort((core, np.concatenate(steps), cluster))
    edges = np.append(np.unique(cluster[order], return_index=True)[1], len(order))
    table, heavy = np.concatenate(tables), elements > _WORTH_SHARING
    return _Kernel(trace.kernel.layer, table, np.concatenate(starts)[order], edges, heavy)
