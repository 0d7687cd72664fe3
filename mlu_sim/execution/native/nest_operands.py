"""How a loop nest moves through its operands, and reads and writes their vectors."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from mlu_sim.dtypes import DType
from mlu_sim.execution.native.arithmetic import Arithmetic, stored_element
from mlu_sim.execution.native.code import (
    I1,
    I32,
    I64,
    LANES,
    VOID,
    Routine,
    Value,
    is_vector,
    mangled,
    sequence,
    splat,
)

EVERY_LANE = splat(I1, 1)
VECTOR_AXIS = -1
TRANSPOSED_AT_ONCE = 4  # rows; processors shuffle fastest within groups of four lanes
_ALIGNMENT = I32(1)


class LaneAccess(NamedTuple):
    dtype: DType
    along_vector: Literal["dense", "same", "strided"]
    still: tuple[int, ...] = ()  # the loops along which it is known not to move


class Operand:
    """Its arguments are a pointer and a stride for each axis."""

    def __init__(self, access: LaneAccess, rank: int, code: Routine, math: Arithmetic) -> None:
        self.access, self._code, self._math = access, code, math
        self.start = code.take_pointer()
        self._strides = code.take(rank)

    def moved(self, pointer: Value, axis: int, index: Value) -> Value:
        """The very same value if it stands still, so that it is loaded only once."""
        dtype, along_vector, still = self.access
        if axis in still or (axis == VECTOR_AXIS and along_vector == "same"):
            return pointer
        is_dense = axis == VECTOR_AXIS and along_vector == "dense"
        stride = I64(dtype.itemsize) if is_dense else self._strides[axis]
        return self._code.offset(pointer, self._code.mul(index, stride))

    def lane_offsets(self) -> Value:
        stride = self._code.broadcast(self._strides[VECTOR_AXIS])
        return self._code.mul(sequence(I64, range(LANES)), stride)

    def load(self, pointer: Value, mask: Value) -> Value:
        """`pointer` may be a vector of them."""
        code = self._code
        dtype, along_vector, _ = self.access
        element = stored_element(dtype)
        if not is_vector(pointer) and along_vector == "strided":
            pointer = code.offset(pointer, self.lane_offsets())
        if not is_vector(pointer) and along_vector == "same":
            raw = code.broadcast(code.read(element, pointer))
        else:
            raw = code.read_lanes(element, pointer, mask)
        return self._math.widen(raw, dtype)

    def store(self, value: Value, pointer: Value, mask: Value) -> None:
        code = self._code
        dtype, along_vector, _ = self.access
        raw = self._math.narrow(value, dtype)
        if along_vector == "same":
            code.write(code.first_lane(raw), pointer)
            return
        if along_vector == "strided" and mask is EVERY_LANE:
            for lane in range(LANES):  # a scatter would take each address out of a vector
                code.write(code.extract_element(raw, I32(lane)), pointer)
                pointer = code.offset(pointer, self._strides[VECTOR_AXIS])
            return
        if along_vector == "strided":
            pointer = code.offset(pointer, self.lane_offsets())
        verb = "scatter" if is_vector(pointer) else "store"
        name = f"masked.{verb}.{mangled(raw.type)}.{mangled(pointer.type)}"
        code.call_llvm(VOID, name, raw, pointer, _ALIGNMENT, mask)

    def store_transposed(self, rows: Sequence[Value], pointer: Value) -> None:
        """Each lane's values lie side by side."""
        code = self._code
        first, second = _interleaved(code, rows[:2], run=1), _interleaved(code, rows[2:], run=1)
        pairs = zip(first, second, strict=True)
        mixed = [own for pair in pairs for own in _interleaved(code, pair, run=2)]
        raw = [self._math.narrow(own, self.access.dtype) for own in mixed]
        for group in range(0, LANES, TRANSPOSED_AT_ONCE):
            for own in raw:
                code.write(code.shuffle(own, range(group, group + TRANSPOSED_AT_ONCE)), pointer)
                pointer = code.offset(pointer, self._strides[VECTOR_AXIS])


def _interleaved(code: Routine, pair: Sequence[Value], run: int) -> list[Value]:
    """The lower halves of their groups of lanes, and the upper ones, in alternating runs."""
    lower = (0, LANES, 1, LANES + 1) if run == 1 else (0, 1, LANES, LANES + 1)
    lanes = [group + own for group in range(0, LANES, TRANSPOSED_AT_ONCE) for own in lower]
    return [code.shuffle_vector(*pair, sequence(I32, (n + half for n in lanes))) for half in (0, 2)]


class Coordinate:
    """Where an operand stands along an axis of its tensor, which it may reach out of.

    Its arguments are the first position, a step for each axis, and the tensor's size.
    """

    def __init__(self, moves: Sequence[int], rank: int, code: Routine) -> None:
        """It `moves` only along those loops."""
        self._code, self._moves = code, moves
        self.start, *self._steps, self._size = code.take(rank + 2)

    def moved(self, position: Value, axis: int, index: Value) -> Value:
        if axis not in self._moves:
            return position
        return self._code.add(position, self._code.mul(index, self._steps[axis]))

    def is_inside(self, position: Value) -> Value:
        return self._code.below(position, self._size)


class Blanks:
    """A row of the fill, read in the place of what lies outside. Its argument is a pointer.

    It goes along the vector axis for both, so that all vectors of a row share the choice.
    """

    def __init__(self, access: LaneAccess, code: Routine) -> None:
        self._code = code
        self._stride = access.dtype.itemsize * (access.along_vector == "dense")
        self._row = code.take_pointer()
        self.start = I64(0)

    def moved(self, distance: Value, axis: int, index: Value) -> Value:
        if axis != VECTOR_AXIS:
            return distance
        return self._code.add(distance, self._code.mul(index, self._stride))

    def unless(self, is_inside: Value, row: Value, distance: Value) -> Value:
        return self._code.offset(self._code.select(is_inside, row, self._row), distance)


class Lookahead:
    """Where memory is fetched that will be read soon.

    Its arguments are a pointer and a stride for each axis. That of the vector axis is for a vector.
    """

    def __init__(self, rank: int, code: Routine) -> None:
        self._code = code
        self.start = code.take_pointer()
        self._strides = code.take(rank)

    def moved(self, pointer: Value, axis: int, index: Value) -> Value:
        steps = self._code.udiv(index, LANES) if axis == VECTOR_AXIS else index
        return self._code.offset(pointer, self._code.mul(steps, self._strides[axis]))
