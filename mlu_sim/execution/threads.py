"""Takes the host's threads through the phases of a program."""

import functools
import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.execution.moves import Moves
from mlu_sim.execution.native.code import WORD_BYTES
from mlu_sim.execution.native.dispatcher import (
    CountField,
    CursorField,
    MoveField,
    PhaseField,
    dispatcher,
)
from mlu_sim.execution.native.faults import Fault
from mlu_sim.execution.tables.phases import Phase

_FAULTS = {
    Fault.FLOAT16_OVERFLOW: "A value in or after {!r} overflows float16, whose largest is 65504.",
    Fault.BAD_INDEX: "An index in {!r} is out of range.",
}
# Some 40 ms, after which Python can notice Ctrl-C. It comes back to cold caches, so not sooner.
_ELEMENTS_AT_ONCE = 1 << 27
_ELEMENTS_FOR_A_THREAD = 200_000  # with fewer, waking it takes longer than its work
_NAP_SECONDS = 5e-5


def host_threads() -> int:
    """LITE_MLU_THREADS, or all the processors that this process may use."""
    chosen = os.environ.get("LITE_MLU_THREADS", "")
    if chosen and not (chosen.isdecimal() and int(chosen)):
        raise Error(f"LITE_MLU_THREADS is {chosen!r}, not a positive number.")
    if chosen:
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Itinerary:
    """The phases in the order of a run, as the table that the dispatcher reads."""

    def __init__(self, phases: Sequence[Phase], moves: Moves) -> None:
        self._phases, self._moves = phases, moves
        self._table = np.zeros((len(phases), len(PhaseField)), np.int64)
        fields = [PhaseField.SHARES, PhaseField.EDGES, PhaseField.ROWS, PhaseField.COST]
        entries = {
            phase: (phase.shares, phase.edges.ctypes.data, phase.rows.ctypes.data, phase.cost)
            for phase in set(self._phases)
        }
        self._table[:, fields] = np.reshape([entries[own] for own in self._phases], (-1, 4))
        firsts = np.cumsum(moves.counts) - moves.counts
        self._table[:, PhaseField.MOVES] = firsts * len(MoveField) * WORD_BYTES
        self._table[:, PhaseField.MOVE_COUNT] = moves.counts
        shared = sum(phase.elements for phase in self._phases if phase.shares > 1)
        widest = max((phase.shares for phase in entries), default=1)
        self.useful_threads = max(min(widest, shared // _ELEMENTS_FOR_A_THREAD), 1)
        self.bytes = self._table.nbytes + sum(phase.bytes for phase in entries)

    def follow(
        self, addresses: Sequence[Array], flags: Array, arguments: Mapping[str, int]
    ) -> None:
        """With a thread for each table of the memories' addresses."""
        moves = self._moves.rows_for(arguments)
        table = self._table.copy()
        table[:, PhaseField.MOVES] += moves.ctypes.data
        counts = np.zeros((len(self._table), len(CountField)), np.int64)
        abandoned = threading.Event()
        travel = functools.partial(self._travel, table, counts, flags, abandoned)
        futures = []
        try:
            for memories in addresses[1:]:
                futures.append(_helpers(os.getpid()).submit(travel, memories.ctypes.data))
            travel(addresses[0].ctypes.data)
        finally:
            abandoned.set()
            _outlast(futures)
        if flags.any():
            last = self._phases[np.flatnonzero(counts[:, CountField.TAKEN])[-1]]
            raise Error(_FAULTS[Fault(int(flags.argmax()))].format(last.layer))

    def _travel(
        self, table: Array, counts: Array, flags: Array, abandoned: threading.Event, memories: int
    ) -> None:
        cursor = np.zeros(len(CursorField), np.int64)
        phases = len(self._table)
        tables = (table.ctypes.data, counts.ctypes.data, cursor.ctypes.data)
        while cursor[CursorField.PHASE] < phases and not flags.any() and not abandoned.is_set():
            if cursor[CursorField.IS_WAITING]:
                time.sleep(_NAP_SECONDS)
            dispatcher()(*tables, memories, flags.ctypes.data, phases, _ELEMENTS_AT_ONCE)


@functools.cache
def _helpers(_process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="mlu_sim")


def _outlast(futures: list[Future[None]]) -> None:
    """Wait for the helpers even through Ctrl-C: they write to memory that the caller frees."""
    try:
        wait([future for future in futures if not future.cancel()])
    except KeyboardInterrupt:
        _outlast(futures)
        raise
