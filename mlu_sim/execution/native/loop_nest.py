"""The routine behind copies, maps and reductions: loops around one formula on vectors.

Its row of arguments holds the extents of the outer loops, of the reduced loops and of the vector
axis; those of each operand, the result first; of each coordinate; of any blanks; of each lookahead;
the literals; a pointer to the fault flags; and for a gather the count and the stride.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from llvmlite import ir

from mlu_sim.dtypes import BOOL, DType, value_range
from mlu_sim.execution.native.arithmetic import REGISTERS, Arithmetic
from mlu_sim.execution.native.code import (
    I64,
    LANES,
    Routine,
    Value,
    splat,
)
from mlu_sim.execution.native.faults import Fault, Faults
from mlu_sim.execution.native.nest_operands import (
    EVERY_LANE,
    VECTOR_AXIS,
    Blanks,
    Coordinate,
    LaneAccess,
    Lookahead,
    Operand,
)
from mlu_sim.formula import Formula
from mlu_sim.isa import Reduction

_LINE_BYTES = 64  # of the host's caches
_Mover: TypeAlias = Operand | Coordinate | Blanks | Lookahead
# Where each mover stands.
_Place: TypeAlias = tuple[Value, ...]
# The places whose results are computed side by side, and so share what they load.
_Block: TypeAlias = list[_Place]


@dataclass(frozen=True)
class LoopNest:
    formula: Formula  # of the inputs, then its literals
    operands: tuple[LaneAccess, ...]  # the result, the inputs and the extras
    literals: tuple[DType, ...]  # the formula's, then the epilogue's
    outer_loops: tuple[int, ...]  # how many iterations of each make a block
    vectors: int = 1  # in a block. Across lanes, each has a total of its own until the end.
    reduction: Reduction | None = None
    reduced_loops: tuple[int | None, ...] = ()  # a known extent is unrolled
    across_lanes: bool = False  # whether the vector axis is reduced too
    epilogue: Formula | None = None  # of the result, the extras, then its literals
    extras: int = 0
    # The loops along which each moves. The first input is the fill where one of them is outside.
    coordinates: tuple[tuple[int, ...], ...] = ()
    # Where a block's windows overlap, along the last outer loops: the taps from one to the next.
    slides: tuple[int, ...] = ()
    transposes: bool = False  # whether a block's results lie side by side, and its lanes do not
    gathers: bool = False  # whether the second input holds indices for the first
    streamed: tuple[int, ...] = ()  # the operands that have a lookahead

    def define(self, module: ir.Module, name: str) -> None:
        _Writer(self, Routine(module, name)).write()


class _Writer:
    def __init__(self, nest: LoopNest, code: Routine) -> None:
        self.nest = nest
        self.code = code
        self.math = Arithmetic(code, self._note_overflow)
        self.summing = Arithmetic(code, self._note_overflow, fused=nest.reduction is not None)
        rank = len(nest.outer_loops) + len(nest.reduced_loops) + 1
        self.extents = code.take(rank)
        self.operands = [Operand(access, rank, code, self.math) for access in nest.operands]
        self.coordinates = [Coordinate(moves, rank, code) for moves in nest.coordinates]
        self.blanks = [Blanks(nest.operands[1], code)] if nest.coordinates else []
        self.lookaheads = [Lookahead(rank, code) for _ in nest.streamed]
        self.inputs = range(1, len(nest.operands) - nest.extras)
        self.literals = self.math.literals(code.take(len(nest.literals)), nest.literals)
        self.flags = code.take_pointer()
        self.index_count, self.index_stride = code.take(2) if nest.gathers else (I64(0), I64(0))
        self.faults = Faults(code)
        self.mask = EVERY_LANE

    def write(self) -> None:
        code = self.code
        with contextlib.ExitStack() as loops:
            block = [tuple(own.start for own in self._movers)]
            for axis, abreast in enumerate(self.nest.outer_loops):
                block = loops.enter_context(self._loop(axis, block, abreast))
            if self.nest.across_lanes:
                self._compute(block)
            else:
                self._each_vector(block, self._compute, self.nest.vectors)
        self.faults.report(self.flags)
        code.finish()

    def _note_overflow(self, lanes: Value) -> None:
        self.faults.note(Fault.FLOAT16_OVERFLOW, lanes, self.mask)

    @property
    def _movers(self) -> list[_Mover]:
        return [*self.operands, *self.coordinates, *self.blanks, *self.lookaheads]

    def _moved(self, block: _Block, axis: int, *indices: Value) -> _Block:
        @functools.cache
        def moved(mover: _Mover, start: Value, index: Value) -> Value:
            return mover.moved(start, axis, index)

        return [
            tuple(moved(*own, index) for own in zip(self._movers, place, strict=True))
            for place in block
            for index in indices
        ]

    @contextlib.contextmanager
    def _loop(self, axis: int, block: _Block, abreast: int = 1) -> Iterator[_Block]:
        """A block that would reach past the end computes some results more than once."""
        code, extent = self.code, self.extents[axis]
        stays_whole = self.nest.slides or self.nest.transposes
        with code.loop(extent, abreast) as first:
            if stays_whole:
                first = code.intrinsic("smin", first, code.sub(extent, abreast))
            others = [code.add(first, step) for step in range(1, abreast)]
            if not stays_whole:
                others = [code.intrinsic("smin", index, code.sub(extent, 1)) for index in others]
            yield self._moved(block, axis, first, *others)

    def _at_a_tap(self, block: _Block, axis: int, tap: int) -> _Block:
        """Overlapping windows are all reached from the first, so that they share their loads."""
        places = self._moved(block, axis, I64(tap))
        from_the_end = axis - (len(self.extents) - 1)
        if -from_the_end > len(self.nest.slides):
            return places
        slide = self.nest.slides[from_the_end]
        abreast, *inner = self.nest.outer_loops[from_the_end:]
        apart = math.prod(inner)  # in the block, from one window to the next
        sliding = [mover in (self.operands[1], *self.coordinates) for mover in self._movers]
        for number, place in enumerate(places):
            window = number // apart % abreast
            first = block[number - window * apart]
            (slid,) = self._moved([first], axis, I64(tap + window * slide))
            places[number] = tuple(slid[n] if does else place[n] for n, does in enumerate(sliding))
        return places

    def _each_vector(self, block: _Block, body: Callable[[_Block], None], most: int) -> None:
        code, length = self.code, self.extents[VECTOR_AXIS]
        done = I64(0)
        for vectors in dict.fromkeys((most, 1)):
            left = code.sub(length, done)
            whole = code.sub(left, code.srem(left, vectors * LANES))
            with code.loop(whole, vectors * LANES) as passed:
                first = code.add(done, passed)
                indices = (code.add(first, number * LANES) for number in range(vectors))
                body(self._moved(block, VECTOR_AXIS, *indices))
            done = code.add(done, whole)
        with code.if_then(code.compare(done, "<", length)):
            self.mask = code.first_lanes(code.sub(length, done))
            body(self._moved(block, VECTOR_AXIS, done))
        self.mask = EVERY_LANE

    def _each_reduced(self, block: _Block, body: Callable[[_Block], None], depth: int = 0) -> None:
        axis = len(self.nest.outer_loops) + depth
        loops = self.nest.reduced_loops
        if not self.nest.across_lanes:
            self._fetch_ahead(block, [n for n in self.nest.streamed if self._last_move(n) == axis])
        if depth < len(loops) and (extent := loops[depth]):
            for index in range(extent):
                self._each_reduced(self._at_a_tap(block, axis, index), body, depth + 1)
        elif depth < len(loops):
            with self._loop(axis, block) as moved:
                self._each_reduced(moved, body, depth + 1)
        elif self.nest.across_lanes:
            self._each_vector(block, body, self.nest.vectors)
        else:
            body(block)

    def _last_move(self, operand: int) -> int:
        """The first reduced axis from which on the operand stands still."""
        axis = len(self.extents) - 1
        while axis > len(self.nest.outer_loops) and axis - 1 in self.nest.operands[operand].still:
            axis -= 1
        return axis

    def _fetch_ahead(self, block: _Block, operands: Sequence[int]) -> None:
        for number in operands:
            position = self.nest.streamed.index(number) - len(self.lookaheads)
            pointers = list({place[number]: place[position] for place in reversed(block)}.values())
            vector_bytes = LANES * self.nest.operands[number].dtype.itemsize
            in_a_line = 1 if self.nest.across_lanes else max(_LINE_BYTES // vector_bytes, 1)
            for pointer in pointers[::in_a_line]:
                self.code.prefetch(pointer)

    def _compute(self, block: _Block) -> None:
        """All of a block is read before any is written, since a place may be in it twice."""
        if not self.nest.reduction:
            self._fetch_ahead(block, self.nest.streamed)
        results = self._totals(block) if self.nest.reduction else self._elements(block)
        results = [self._finished(*own) for own in zip(results, block, strict=True)]
        if self.nest.transposes and self.mask is EVERY_LANE:
            self.operands[0].store_transposed(results, block[0][0])
            return
        for result, place in zip(results, block, strict=True):
            self.operands[0].store(result, place[0], self.mask)

    def _finished(self, result: Value, place: _Place) -> Value:
        if self.nest.epilogue is None:
            return result
        numbers = range(self.inputs.stop, len(self.operands))
        extras = [self.operands[number].load(place[number], self.mask) for number in numbers]
        literals = self.literals[self._literal_count :]
        return self.math.evaluate(self.nest.epilogue, [result, *extras, *literals])

    @property
    def _literal_count(self) -> int:
        """Of the formula. A gather's takes only one of the two inputs."""
        return self.nest.formula.arity - len(self.inputs) + self.nest.gathers

    def _totals(self, block: _Block) -> list[Value]:
        code, neutral, kind = self.code, self._neutral, self.nest.reduction
        assert kind
        pieces = self.nest.vectors if self.nest.across_lanes else 1
        slots = [[code.variable(neutral) for _ in range(pieces)] for _ in block]

        def accumulate(terms: _Block) -> None:
            in_use = (slot for own in slots for slot in own[: len(terms) // len(block)])
            for slot, element in zip(in_use, self._elements(terms), strict=True):
                if self.nest.across_lanes:
                    element = code.select(self.mask, element, neutral)
                code.write(self.summing.apply(kind, code.read(neutral.type, slot), element), slot)

        self._each_reduced(block, accumulate)
        combine = functools.partial(self.math.apply, kind)
        read = functools.partial(code.read, neutral.type)
        totals = [functools.reduce(combine, map(read, own)) for own in slots]
        for distance in (8, 4, 2, 1) if self.nest.across_lanes else ():
            swapped = [lane ^ distance for lane in range(LANES)]
            totals = [combine(own, code.shuffle(own, swapped)) for own in totals]
        return totals

    @property
    def _neutral(self) -> Value:
        inputs = [self.nest.operands[number].dtype for number in self.inputs]
        literals = self.nest.literals[: self._literal_count]
        register = self.nest.formula.result_register([*inputs, *literals])
        assert register != BOOL and self.nest.reduction
        low, high = value_range(register)
        neutral = {"add": 0, "mul": 1, "min": high, "max": low}[self.nest.reduction]
        return splat(REGISTERS[register], neutral)

    def _elements(self, block: _Block) -> list[Value]:
        if self.nest.across_lanes:
            self._fetch_ahead(block, self.nest.streamed)
        load = functools.cache(lambda number, at: self.operands[number].load(at, self.mask))

        def inputs(place: _Place) -> Sequence[Value]:
            if self.nest.gathers:
                return [self._gathered(place)]
            others = (load(number, place[number]) for number in self.inputs[1:])
            return [load(1, self._unless_outside(place)), *others] if self.inputs else []

        literals = self.literals[: self._literal_count]
        return [self.summing.evaluate(self.nest.formula, [*inputs(at), *literals]) for at in block]

    def _unless_outside(self, place: _Place) -> Value:
        """Where the first input is read."""
        if not self.blanks:
            return place[1]
        *positions, distance = place[len(self.operands) :][: len(self.coordinates) + 1]
        inside = map(Coordinate.is_inside, self.coordinates, positions)
        return self.blanks[0].unless(functools.reduce(self.code.and_, inside), place[1], distance)

    def _gathered(self, place: _Place) -> Value:
        code, (_, source, indices) = self.code, self.operands
        count = code.broadcast(self.index_count)
        index = code.sext(indices.load(place[2], self.mask), I64)
        index = code.select(code.compare(index, "<", 0), code.add(index, count), index)
        bad = code.not_(code.below(index, count))
        self.faults.note(Fault.BAD_INDEX, bad, self.mask)
        index = code.select(bad, splat(I64, 0), index)
        distance = code.mul(index, code.broadcast(self.index_stride))
        if indices.access.along_vector == "same":
            distance = code.first_lane(distance)
        else:
            distance = code.add(distance, source.lane_offsets())
        return source.load(code.offset(place[1], distance), self.mask)
