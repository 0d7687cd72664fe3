"""A Paddle operator as its importer sees it: named slots, and attributes that may be tensors."""

import itertools
from typing import Any, TypeVar

import numpy as np

from lite_mlu.expansions.emitter import Call, Emitter, Value
from lite_mlu.expansions.idioms import to_channels_first, to_channels_last
from lite_mlu.expansions.paddle.attributes import TRAINING_SLOTS, is_inert
from lite_mlu.frontends.paddle.messages import DATA_TYPES
from lite_mlu.frontends.paddle.program import WIRING, Wiring, holds_int8
from mlu_bridges.builder import along
from mlu_sim.dtypes import FLOAT16, FLOAT32, INT8, Array, DType, is_float
from mlu_sim.errors import Error

T = TypeVar("T")
_KINDS: dict[type, tuple[type, ...]] = {bool: (int,), int: (int,), float: (int, float), str: (str,)}
_CHANNELS_LAST = ("NHWC", "NDHWC", "NLC")
_LAYOUTS = ("NCHW", "NCDHW", "NCL", "NC", "AnyLayout", "Undefined(AnyLayout)", *_CHANNELS_LAST)


class PaddleCall:
    """It notes what the importer reads, so that nothing can be ignored by accident."""

    def __init__(self, g: Emitter, call: Call) -> None:
        self.type = call.kind.removeprefix("paddle.")
        self.wiring: Wiring = call.get(WIRING)
        self._g = g
        self._attributes = {name: v for name, v in call.attributes.items() if name != WIRING}
        values = (value for value in call.inputs if value)
        self._slots = {
            slot: list(itertools.islice(values, count))
            for slot, count in self.wiring.inputs.items()
        }
        self._read: set[str] = set()

    def check_all_was_read(self) -> None:
        for name, value in self._attributes.items():
            if name not in self._read and not is_inert(name, value):
                raise Error(f"lite-mlu does not implement its attribute {name} = {value!r}.")
        for slot in sorted(self._slots.keys() - self._read - TRAINING_SLOTS):
            raise Error(f"lite-mlu does not implement its input {slot}.")

    def ignore(self, *names: str) -> None:
        """Attributes or inputs that cannot change this operator's result."""
        self._read.update(names)

    def __getitem__(self, slot: str) -> Value:
        return self.weight(slot, channel_axis=-1)

    def optional(self, slot: str) -> Value | None:
        return self[slot] if slot in self._slots else None

    def all(self, slot: str) -> list[Value]:
        """The inputs of a slot that takes a list."""
        self._read.add(slot)
        return self._slots.get(slot, [])

    def weight(self, slot: str, channel_axis: int) -> Value:
        """An input as the kernel gets it. Paddle-Lite's opt may have stored it in another type."""
        values = self.all(slot)
        if len(values) != 1:
            raise Error(f"It has {len(values)} inputs as {slot}, and takes one.")
        (value,) = values
        if steps := self.wiring.weight_steps.get(slot):
            value = dequantize(self._g, value, steps, channel_axis)
        return self._g("Cast", value, to=FLOAT16) if slot in self.wiring.halved else value

    def has(self, name: str) -> bool:
        return name in self._attributes or name in self._slots

    def get(self, name: str, default: T) -> T:
        """An attribute, which has to be of the same kind as its default."""
        self._read.add(name)
        value: T = self._attributes.get(name, default)
        if not isinstance(value, _KINDS[type(default)]):
            raise Error(f"Its attribute {name} is {value!r}, not of type {type(default).__name__}.")
        return value

    def choice(self, name: str, *allowed: T) -> T:
        """An attribute that has one of a few values. The first is its default."""
        value = self.get(name, allowed[0])
        if value not in allowed:
            raise Error(f"lite-mlu does not implement its attribute {name} = {value!r}.")
        return value

    def numbers(self, name: str, *slots: str) -> list[Any]:
        """An attribute as a list. The first of `slots` that is present overrides it."""
        self._read.update((name, *slots))
        for slot in (*slots, name):
            if slot in self._slots:
                arrays = map(self._g.read, self._slots[slot])
                return [number for array in arrays for number in array.ravel().tolist()]
        value = self._attributes.get(name, [])
        values = list(value) if isinstance(value, list) else [value]
        if not all(isinstance(item, int | float) for item in values):
            raise Error(f"Its attribute {name} is {value!r}, not numbers.")
        return values

    def ints(self, name: str, *slots: str) -> list[int]:
        return list(map(int, self.numbers(name, *slots)))

    def number(self, name: str, default: T, *slots: str) -> T:
        """One number, which is made an integer if its default is one."""
        value: Any = next(iter(self.numbers(name, *slots)), default)
        return int(value) if isinstance(default, int) else value  # type: ignore[return-value]

    def required(self, name: str) -> Any:
        """A number that has no default."""
        if not self.numbers(name):
            raise Error(f"Its attribute {name} is missing.")
        return self.numbers(name)[0]

    def dtype(self, name: str, default: DType = FLOAT32) -> DType:
        """A ProgramDesc numbers its types, and PIR names them."""
        self._read.add(name)
        given = self._attributes.get(name, -1)
        if given == -1 or "undefined" in str(given).lower():
            return default
        known = DATA_TYPES | {dtype.name: dtype for dtype in DATA_TYPES.values()}
        if not isinstance(given, int | str) or given not in known:
            raise Error(f"lite-mlu does not implement its attribute {name} = {given!r}.")
        return known[given]

    @property
    def nhwc(self) -> bool:
        layouts = [self.choice(name, *_LAYOUTS) for name in ("data_format", "data_layout")]
        return any(layout in _CHANNELS_LAST for layout in layouts)

    def channels_first(self, x: Value) -> Value:
        return to_channels_first(self._g, x) if self.nhwc else x

    def own_layout(self, x: Value) -> Value:
        return to_channels_last(self._g, x) if self.nhwc else x


def dequantize(g: Emitter, codes: Value, steps: Any, axis: int = 0) -> Value:
    """`steps` is one number, or one for each position along `axis`."""
    scale: Array = np.asarray(steps, FLOAT32).ravel()
    scale = scale[:1].reshape(()) if len(set(scale.tolist())) == 1 else scale
    codes = g.codes(codes) or codes
    if is_float(codes.dtype):  # Paddle often keeps codes in float tensors
        if not (codes.constant and holds_int8(g.read(codes))):
            return g(
                "Mul", codes, along(scale, axis % codes.rank, codes.rank) if scale.ndim else scale
            )
        codes = g("Cast", codes, to=INT8)
    return g("DequantizeLinear", codes, scale, axis=axis)
