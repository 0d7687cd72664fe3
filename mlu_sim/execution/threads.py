"""Takes the host's threads through the phases of a program."""

import ctypes
import functools
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.execution.moves import Moves
from mlu_sim.execution.native.dispatcher import (
    CountField,
    CursorField,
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
        self._table[:, PhaseField.FIRST_MOVE] = np.cumsum(moves.counts) - moves.counts
        self._table[:, PhaseField.MOVE_COUNT] = moves.counts
        shared = sum(phase.elements for phase in self._phases if phase.shares > 1)
        widest = max((phase.shares for phase in entries), default=1)
        self.useful_threads = max(min(widest, shared // _ELEMENTS_FOR_A_THREAD), 1)
        self.bytes = self._table.nbytes + sum(phase.bytes for phase in entries)

    def follow(
        self, addresses: Sequence[Array], flags: Array, arguments: Mapping[str, int]
    ) -> None:
        """With a thread for each table of the memories' addresses."""
        journey = _Journey(self._table, self._moves.rows_for(arguments), flags)
        futures = []
        try:
            for memories in addresses[1:]:
                futures.append(_helpers(os.getpid()).submit(journey.travel, memories.ctypes.data))
            journey.travel(addresses[0].ctypes.data)
        finally:
            journey.is_abandoned = True
            _outlast(futures)
        if journey.has_failed:
            last = self._phases[np.flatnonzero(journey.counts[:, CountField.TAKEN])[-1]]
            raise Error(_FAULTS[Fault(int(flags.argmax()))].format(last.layer))


class _Journey:
    """What the threads of one run share. The caches are cold here, so it calls little of numpy."""

    def __init__(self, table: Array, moves: Array, flags: Array) -> None:
        self._table, self._moves, self._flags = table, moves, flags
        self.counts = np.zeros((len(table), len(CountField)), np.int64)
        self.is_abandoned = False

    @property
    def has_failed(self) -> bool:
        return any(self._flags.tobytes())

    def travel(self, memories: int) -> None:
        cursor = (ctypes.c_int64 * len(CursorField))()
        phases = len(self._table)
        arrays = self._table, self._moves, self.counts, self._flags
        shared = [array.ctypes.data for array in arrays]
        while cursor[CursorField.PHASE] < phases and not (self.has_failed or self.is_abandoned):
            if cursor[CursorField.IS_WAITING]:
                time.sleep(_NAP_SECONDS)
            dispatcher()(*shared, ctypes.addressof(cursor), memories, phases, _ELEMENTS_AT_ONCE)


@functools.cache
def _helpers(_process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="mlu_sim")


def _outlast(futures: list[Future[None]]) -> None:
    """Wait for the helpers even through Ctrl-C: they write to memory that the caller frees."""
    try:
        if started := [future for future in futures if not future.cancel()]:
            wait(started)
    except KeyboardInterrupt:
        _outlast(futures)
        raise
