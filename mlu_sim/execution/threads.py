"""Takes the host's threads through the phases of a program."""

import functools
import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.execution.native.code import WORD_BYTES
from mlu_sim.execution.native.dispatcher import (
    CountField,
    CursorField,
    MoveField,
    PhaseField,
    dispatcher,
)
from mlu_sim.execution.native.loop_nest import Fault
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.execution.tables.phases import Phase
from mlu_sim.isa.index import evaluate, variables_of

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


class Turn(NamedTuple):
    """A phase, with the variables of the repeats that it runs in."""

    phase: Phase
    variables: Mapping[str, int]


class Itinerary:
    """The phases in the order of a run, as the table that the dispatcher reads."""

    def __init__(self, turns: Sequence[Turn], memories: Memories) -> None:
        self._phases = [turn.phase for turn in turns]
        self._table = np.zeros((len(turns), len(PhaseField)), np.int64)
        fields = [PhaseField.SHARES, PhaseField.EDGES, PhaseField.ROWS, PhaseField.COST]
        entries = {
            phase: (phase.shares, phase.edges.ctypes.data, phase.rows.ctypes.data, phase.cost)
            for phase in set(self._phases)
        }
        self._table[:, fields] = np.reshape([entries[own] for own in self._phases], (-1, 4))
        self._moves, counts = _moves(turns, memories)
        firsts = np.cumsum(counts) - counts
        self._table[:, PhaseField.MOVES] = (
            self._moves.ctypes.data + firsts * len(MoveField) * WORD_BYTES
        )
        self._table[:, PhaseField.MOVE_COUNT] = counts
        shared = sum(phase.elements for phase in self._phases if phase.shares > 1)
        widest = max((phase.shares for phase in entries), default=1)
        self.useful_threads = max(min(widest, shared // _ELEMENTS_FOR_A_THREAD), 1)
        self.bytes = self._table.nbytes + self._moves.nbytes + sum(own.bytes for own in entries)

    def follow(self, addresses: Sequence[int], flags: Array) -> None:
        """With a thread for each table of the memories' addresses."""
        counts = np.zeros((len(self._table), len(CountField)), np.int64)
        abandoned = threading.Event()
        travel = functools.partial(self._travel, counts, flags, abandoned)
        futures = []
        try:
            for memories in addresses[1:]:
                futures.append(_helpers(os.getpid()).submit(travel, memories))
            travel(addresses[0])
        finally:
            abandoned.set()
            _outlast(futures)
        if flags.any():
            last = self._phases[np.flatnonzero(counts[:, CountField.TAKEN])[-1]]
            raise Error(_FAULTS[Fault(int(flags.argmax()))].format(last.layer))

    def _travel(
        self, counts: Array, flags: Array, abandoned: threading.Event, memories: int
    ) -> None:
        cursor = np.zeros(len(CursorField), np.int64)
        phases = len(self._table)
        tables = (self._table.ctypes.data, counts.ctypes.data, cursor.ctypes.data)
        while cursor[CursorField.PHASE] < phases and not flags.any() and not abandoned.is_set():
            if cursor[CursorField.IS_WAITING]:
                time.sleep(_NAP_SECONDS)
            dispatcher()(*tables, memories, flags.ctypes.data, phases, _ELEMENTS_AT_ONCE)


def _moves(turns: Sequence[Turn], memories: Memories) -> tuple[Array, Array]:
    """Where the views go that move with repeats, and how many do so before each turn."""
    moves: list[tuple[int, int, int]] = []
    counts = np.zeros(len(turns), np.int64)
    needs = {offset: variables_of(offset) for _, offset in memories.moving}
    latest: Mapping[str, int] = {}
    for number, (_, variables) in enumerate(turns):
        if variables != latest:
            moved = [
                (view, memory, evaluate(offset, variables))
                for (memory, offset), view in memories.moving.items()
                if needs[offset] <= variables.keys()
            ]
            moves += moved
            counts[number] = len(moved)
        latest = variables
    return np.array(moves, np.int64).reshape(-1, len(MoveField)), counts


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
