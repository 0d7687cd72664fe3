"""The loop in which each of the host's threads goes through a program.

    for phase in phases:
        move the views that a repeat moves
        while a share of the phase is left: take it, and make its calls
        wait until every share is done

It pauses once it has used up a budget, since Python notices Ctrl-C only between native calls.
"""

import ctypes
import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from mlu_sim.execution.native.code import I8, I64, POINTER, WORD_BYTES, Code, Value
from mlu_sim.execution.native.faults import Fault
from mlu_sim.execution.native.jit import address_of, call_row
from mlu_sim.execution.native.processor import processor

# A thread spins this often, for some 0.1 ms, before it goes to sleep.
_SPINS = 4096


class PhaseField(enum.IntEnum):
    """The words of a phase in the table of phases."""

    SHARES = 0
    EDGES = 1  # points to where each share starts among the rows, and where the last ends
    ROWS = 2  # points to the addresses of the rows
    COST = 3  # of a call, against the budget
    FIRST_MOVE = 4
    MOVE_COUNT = 5


class MoveField(enum.IntEnum):
    """memories[VIEW] = memories[MEMORY] + OFFSET"""

    VIEW = 0
    MEMORY = 1
    OFFSET = 2


class CountField(enum.IntEnum):
    """A phase's shares, as all threads count them."""

    TAKEN = 0
    DONE = 1


class CursorField(enum.IntEnum):
    """How far one thread has come. All start as 0."""

    PHASE = 0
    ROW = 1
    END = 2  # of its share
    IS_WAITING = 3


@dataclass(frozen=True)
class _Dispatcher:
    def define(self, module: ir.Module, name: str) -> None:
        _Writer(Code(module, name, *[POINTER] * 6, I64, I64)).write()


class _Writer:
    def __init__(self, code: Code) -> None:
        self.code = code
        *pointers, self.phase_count, budget = code.parameters
        self.phases, self.moves, self.counts, self.flags, self.cursor, self.memories = pointers
        self.budget = code.variable(budget)
        self.paused = code.append_basic_block("paused")

    def write(self) -> None:
        code = self.code
        self._set(CursorField.IS_WAITING, I64(0))
        first = self._get(CursorField.PHASE)
        with code.loop(code.sub(self.phase_count, first)) as passed:
            number = code.add(first, passed)
            phase = code.record(self.phases, number, len(PhaseField))
            counts = code.record(self.counts, number, len(CountField))
            self._move_views(phase)
            self._work(phase, counts)
            self._wait(phase, counts)
            for fault in Fault:
                flag = code.read(I8, code.offset(self.flags, I64(fault.value)))
                self._pause_if(code.compare(flag, "!=", 0))
            self._set(CursorField.PHASE, code.add(number, 1))
        code.branch(self.paused)
        code.position_at_end(self.paused)
        code.finish()

    def _get(self, field: CursorField) -> Value:
        return self.code.word(self.cursor, field)

    def _set(self, field: CursorField, value: Value) -> None:
        self.code.write(value, self.code.record(self.cursor, field, 1))

    def _pause_if(self, condition: Value) -> None:
        with self.code.if_then(condition):
            self.code.branch(self.paused)

    def _move_views(self, phase: Value) -> None:
        code = self.code
        moves = code.record(self.moves, code.word(phase, PhaseField.FIRST_MOVE), len(MoveField))
        with code.loop(code.word(phase, PhaseField.MOVE_COUNT)) as number:
            move = code.record(moves, number, len(MoveField))
            start = code.word(self.memories, code.word(move, MoveField.MEMORY))
            entry = code.record(self.memories, code.word(move, MoveField.VIEW), 1)
            code.write(code.add(start, code.word(move, MoveField.OFFSET)), entry)

    def _work(self, phase: Value, counts: Value) -> None:
        code = self.code
        with code.until() as leave_if:
            with code.if_then(self._is_between_shares()):
                share = self._count(counts, CountField.TAKEN)
                leave_if(code.compare(code.word(phase, PhaseField.SHARES), "<=", share))
                edges = code.word(phase, PhaseField.EDGES, POINTER)
                self._set(CursorField.ROW, code.word(edges, share))
                self._set(CursorField.END, code.word(edges, code.add(share, 1)))
            row = self._get(CursorField.ROW)
            call_row(code, code.word(phase, PhaseField.ROWS, POINTER), row, self.memories)
            self._set(CursorField.ROW, code.add(row, 1))
            with code.if_then(self._is_between_shares()):
                self._count(counts, CountField.DONE)
            left = code.sub(code.read(I64, self.budget), code.word(phase, PhaseField.COST))
            code.write(left, self.budget)
            self._pause_if(code.compare(left, "<=", 0))

    def _is_between_shares(self) -> Value:
        return self.code.compare(self._get(CursorField.ROW), "==", self._get(CursorField.END))

    def _count(self, counts: Value, field: CountField) -> Value:
        """Add one, and return what it was before."""
        code = self.code
        return code.atomic_rmw("add", code.record(counts, field, 1), I64(1), "acq_rel")

    def _wait(self, phase: Value, counts: Value) -> None:
        code = self.code
        spins = code.variable(I64(0))
        with code.until() as leave_if:
            counter = code.record(counts, CountField.DONE, 1)
            done = code.load_atomic(counter, "acquire", WORD_BYTES, typ=I64)
            leave_if(code.compare(done, "==", code.word(phase, PhaseField.SHARES)))
            if processor().can_pause:
                code.call_llvm(ir.VoidType(), "x86.sse2.pause")
            code.write(code.add(code.read(I64, spins), 1), spins)
            with code.if_then(code.compare(code.read(I64, spins), ">", _SPINS)):
                self._set(CursorField.IS_WAITING, I64(1))
                code.branch(self.paused)


@functools.cache
def dispatcher() -> Callable[..., None]:
    """Takes the phases, their moves, their counts, the faults' flags, a cursor, the memories, the
    number of phases and the budget. Frees the GIL."""
    words = [*[ctypes.c_void_p] * 6, ctypes.c_int64, ctypes.c_int64]
    return ctypes.CFUNCTYPE(None, *words)(address_of(_Dispatcher()))
