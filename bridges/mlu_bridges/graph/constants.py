"""Values known at build time. They are computed when first needed, and never changed."""

from __future__ import annotations

import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mlu_sim.dtypes import FLOAT32, Array, DType, Shape, nearest

# Equal recipes give the same object for as long as any build uses it. That is how builds for
# different shapes share their bound weights, and how two builds are seen to be the same.
_KNOWN: weakref.WeakValueDictionary[Hashable, Constant] = weakref.WeakValueDictionary()
_LOCK = threading.RLock()


@dataclass(frozen=True, eq=False)
class Quantized:
    """(codes - zero) * scale. The two arrays have the rank of the codes and broadcast to them."""

    codes: Constant
    scale: Array
    zero: Array


@dataclass(frozen=True, eq=False)
class Narrow:
    """(codes - zero) * scale, for weights that are stored in fewer bits than they are used in.

    The parameters have the rank of the codes. Along `block_axis` they have an entry for each
    `block` codes or just one, and along the others they broadcast.
    """

    codes: Constant
    scale: Constant | None = None
    zero: Constant | int = 0
    block_axis: int | None = None
    block: int = 1
    # If the model has them so: the codes in whole blocks, the lowest bits of each byte first.
    in_bytes: Constant | None = None
    # If they become codes of another type: the value is divided by `step`, and rounded to that.
    step: Constant | None = None
    recoded: DType | None = None

    @property
    def parameters(self) -> dict[str, Constant]:
        """By field, in the order in which they apply."""
        fields = {"zero": self.zero, "scale": self.scale, "step": self.step}
        return {name: own for name, own in fields.items() if isinstance(own, Constant)}

    def rearranged(
        self, codes: Constant, move: Callable[[Constant], Constant], **changes: Any
    ) -> Narrow:
        """With other codes, which each parameter follows by `move`."""
        moved: dict[str, Any] = {name: move(own) for name, own in self.parameters.items()}
        return replace(self, codes=codes, in_bytes=None, **moved | changes)

    def by_code(self, values: Array) -> Array:
        """Those of a parameter, so that they broadcast to the codes."""
        if self.block_axis is None or values.shape[self.block_axis] == 1:
            return values
        blocks = np.arange(self.codes.shape[self.block_axis]) // self.block
        return values.take(blocks, self.block_axis)

    def widened(self, dtype: DType) -> Constant:
        def spread(parameter: Constant | float) -> Array | float:
            if isinstance(parameter, Constant):
                return self.by_code(parameter.array().astype(FLOAT32))
            return parameter

        def compute(codes: Array) -> Array:
            values = codes.astype(FLOAT32)
            values -= spread(self.zero)
            values *= spread(self.scale or 1)
            if self.step and self.recoded:
                values = nearest(values / spread(self.step), self.recoded)
            return values.astype(dtype, copy=False)

        source = (self.codes, compute)
        recipe = ("widened", *vars(self).values(), dtype)
        for part in vars(self).values():
            if isinstance(part, Constant) and part.turns:
                return part.by_turn(recipe, lambda turn: self.in_turn(turn).widened(dtype))
        return Constant.made(recipe, lambda: Constant(dtype, self.codes.shape, source, narrow=self))

    def in_turn(self, turn: int) -> Narrow:
        parts = {name: part for name, part in vars(self).items() if isinstance(part, Constant)}
        members: dict[str, Any] = {name: part.in_turn(turn) for name, part in parts.items()}
        return replace(self, **members)

    def transposed(self, order: Shape) -> Narrow:
        block_axis = None if self.block_axis is None else order.index(self.block_axis)
        codes = self.codes.transposed(order)
        return self.rearranged(codes, lambda own: own.transposed(order), block_axis=block_axis)


class _View(NamedTuple):
    original: Constant
    undo: Callable[[Array], Array]


class Constant:
    turns = 0  # of a stack, which has other values in each turn of a block
    cards = 0  # of one that is dealt, and so has other values on each card

    def __init__(
        self,
        dtype: DType,
        shape: Shape,
        source: Array | tuple[Constant, Callable[[Array], Array]],
        quantized: Quantized | None = None,
        narrow: Narrow | None = None,
    ) -> None:
        """`source` is the value, or another constant and what to do to it."""
        self.dtype, self.shape, self.quantized = dtype, shape, quantized
        self._narrow = narrow
        self._source = source
        self._view_of: _View | None = None

    def array(self) -> Array:
        """It is kept, so the simulator can share what it packs from it. Earlier steps are not."""
        with _LOCK:
            # A loop, as a model may chain more steps than Python can nest calls.
            steps = []
            source = self._source
            while isinstance(source, tuple):
                earlier, compute = source
                steps.append(compute)
                source = earlier._source
            for compute in reversed(steps):
                source = _read_only(compute(source))
            self._source = source
            return source

    def in_turn(self, turn: int) -> Constant:
        return self

    def on_card(self, card: int) -> Constant:
        """Of one that is no stack."""
        return self

    @property
    def varies(self) -> bool:
        return bool(self.turns or self.cards)

    @property
    def members(self) -> list[Constant]:
        """What it is in each turn and on each card, or just itself."""
        by_turn = map(self.in_turn, range(self.turns or 1))
        return [own.on_card(card) for own in by_turn for card in range(self.cards or 1)]

    def by_turn(self, recipe: Hashable, make: Callable[[int], Constant]) -> Constant:
        """A constant with as many turns as this one."""
        return make(0)

    def each(self, step: Hashable, change: Callable[[Constant], Constant]) -> Constant:
        """With each of its members changed."""
        return self.by_turn((self, step), lambda turn: change(self.in_turn(turn)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def narrow(self) -> Narrow | None:
        """How the model stores it, if that takes fewer bits."""
        stored = self.quantized
        if stored is None or stored.codes.dtype.itemsize >= self.dtype.itemsize:
            return self._narrow
        zeros = np.unique(stored.zero)
        zero = int(zeros[0]) if len(zeros) == 1 else Constant.of(stored.zero)
        return Narrow(stored.codes, Constant.of(stored.scale), zero)

    @staticmethod
    def deferred(dtype: DType, shape: Shape, read: Callable[[], Array]) -> Constant:
        """A weight that stays in its file until it is first needed."""

        def read_and_keep(_: Array) -> Array:
            array = _read_only(read())
            if constant := itself():
                constant._source = array
            return array

        constant = Constant(dtype, shape, (Constant.stored(np.zeros(0)), read_and_keep))
        itself = weakref.ref(constant)
        return constant

    @staticmethod
    def stored(array: Array) -> Constant:
        """A model's own weight, which is not worth hashing."""
        return Constant(array.dtype, array.shape, _read_only(array))

    @staticmethod
    def of(array: Array) -> Constant:
        """The same object for the same content."""
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        recipe = (array.dtype, array.shape, hashlib.sha256(content).digest())
        return Constant.made(recipe, lambda: Constant.stored(array))

    @staticmethod
    def made(recipe: Hashable, make: Callable[[], Constant]) -> Constant:
        """The constant that `recipe` identifies."""
        with _LOCK:
            constant = _KNOWN.get(recipe)
            if constant is None:
                constant = _KNOWN[recipe] = make()
            return constant

    def derived(
        self, step: Hashable, dtype: DType, shape: Shape, compute: Callable[[Array], Array]
    ) -> Constant:
        return Constant.made((self, step), lambda: Constant(dtype, shape, (self, compute)))

    def rearranged(self, step: Hashable, shape: Shape, move: Callable[[Array], Array]) -> Constant:
        """With its elements moved, as by a transpose. A quantized constant stays quantized."""
        if self.quantized is None:
            return self.derived(step, self.dtype, shape, move)
        codes, *parameters = self.quantized.codes, self.quantized.scale, self.quantized.zero
        scale, zero = (_compact(move(np.broadcast_to(p, self.shape))) for p in parameters)
        return codes.rearranged(step, shape, move).dequantized(scale, zero, self.dtype)

    def viewed(self, step: Hashable, shape: Shape, move: Callable[[Array], Array]) -> Constant:
        """Rearranged by a `move` that only changes strides."""
        return self.rearranged(step, shape, move)

    def transposed(self, order: Shape) -> Constant:
        if self._narrow:
            return self._narrow.transposed(order).widened(self.dtype)
        shape = tuple(self.shape[axis] for axis in order)
        turned = self.viewed(("transposed", order), shape, lambda array: array.transpose(order))
        turned._view_of = _View(self, lambda array: array.transpose(np.argsort(order)))
        return turned

    def laid_out(self, order: Shape) -> Constant:
        """Transposed and dense. The weight that it is made from then keeps no copy of its own."""

        def lay_out(array: Array) -> Array:
            dense = np.require(array.transpose(order), requirements="C")
            if not np.may_share_memory(dense, array):
                self._become(dense.transpose(np.argsort(order)))
            return dense

        shape = tuple(self.shape[axis] for axis in order)
        return self.derived(("laid out", order), self.dtype, shape, lay_out)

    def _become(self, equal: Array) -> None:
        if not isinstance(self._source, tuple):
            self._source = _read_only(equal)
        if self._view_of and np.may_share_memory(undone := self._view_of.undo(equal), equal):
            self._view_of.original._become(undone)

    def reshaped(self, shape: Shape) -> Constant:
        view = self.rearranged(("reshaped", shape), shape, lambda array: array.reshape(shape))
        view._view_of = _View(self, lambda array: array.reshape(self.shape))
        return view

    def as_float(self, dtype: DType) -> Constant:
        """A float in another float format."""
        if dtype.itemsize > self.dtype.itemsize:
            return Narrow(self).widened(dtype)

        def rounded(array: Array) -> Array:
            with np.errstate(over="ignore"):
                return array.astype(FLOAT32, copy=False).astype(dtype)

        return self.derived(dtype, dtype, self.shape, rounded)

    def dequantized(self, scale: Array, zero: Array, dtype: DType) -> Constant:
        def compute(codes: Array) -> Array:
            centred = codes.astype(FLOAT32) - zero.astype(FLOAT32)
            return np.asarray(centred * scale.astype(FLOAT32)).astype(dtype, copy=False)

        recipe = (self, "dequantized", Constant.of(scale), Constant.of(zero), dtype)
        quantized = Quantized(self, scale, zero)
        return Constant.made(
            recipe, lambda: Constant(dtype, self.shape, (self, compute), quantized)
        )


def combined(
    step: Hashable, dtype: DType, shape: Shape, compute: Callable[..., Array], *sources: Constant
) -> Constant:
    """What `compute` makes of the values of several constants, in each turn if they have any."""
    if stack := next((source for source in sources if source.turns), None):

        def in_turn(turn: int) -> Constant:
            members = (source.in_turn(turn) for source in sources)
            return combined(step, dtype, shape, compute, *members)

        return stack.by_turn((step, *sources), in_turn)
    first, *others = sources

    def with_others(array: Array) -> Array:
        return compute(array, *(other.array() for other in others))

    return first.derived((step, *others), dtype, shape, with_others)


def _read_only(array: Array) -> Array:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _compact(array: Array) -> Array:
    """Without the repeats along each axis on which it does not vary."""
    for check_values in (False, True):
        for axis in range(array.ndim):
            first = array[(slice(None),) * axis + (slice(1),)]
            if array.strides[axis] == 0 or (check_values and (array == first).all()):
                array = first
    return array.copy()
