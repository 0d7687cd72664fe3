"""A Paddle operator as its importer sees it: named slots, and attributes that may be tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lite_mlu.expansions.emitter import Call, Emitter, Value, expands
from lite_mlu.expansions.idioms import to_channels_first, to_channels_last
from lite_mlu.frontends.paddle.messages import DATA_TYPES
from lite_mlu.frontends.paddle.program import (
    INPUT_SLOTS,
    MAIN_RESULTS,
    OUTPUT_SLOTS,
    WEIGHT_STEPS,
    holds_int8,
)
from mlu_bridges.builder import along
from mlu_sim.dtypes import FLOAT32, INT8, STORED, Array, DType, is_float
from mlu_sim.errors import Error


class PaddleCall:
    def __init__(self, g: Emitter, call: Call) -> None:
        self.type, self._g, self.attributes = call.kind.removeprefix("paddle."), g, call.attributes
        values = (value for value in call.inputs if value)
        self._slots = {
            slot: list(itertools.islice(values, n)) for slot, n in call.get(INPUT_SLOTS).items()
        }

    def __getitem__(self, slot: str) -> Value:
        if slot not in self._slots:
            raise Error(f"The input {slot} is missing.")
        return self._slots[slot][0]

    def optional(self, slot: str) -> Value | None:
        return self[slot] if slot in self._slots else None

    def all(self, slot: str) -> list[Value]:
        return self._slots.get(slot, [])

    def result_count(self, slot: str) -> int:
        return int(self.attributes[OUTPUT_SLOTS].get(slot, 0))

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def numbers(self, name: str, *slots: str) -> list[Any]:
        """An attribute as a list. The first of `slots` that is present overrides it."""
        for slot in (*slots, name):
            if slot in self._slots:
                return [
                    n for value in self._slots[slot] for n in self._g.read(value).ravel().tolist()
                ]
        value = self.get(name, [])
        return list(value) if isinstance(value, list) else [value]

    def number(self, name: str, default: Any, *slots: str) -> Any:
        return next(iter(self.numbers(name, *slots)), default)

    def dtype(self, name: str, default: DType = FLOAT32) -> DType:
        given = self.get(name, -1)
        if isinstance(given, str):
            return STORED.get(given) or (
                default if "undefined" in given.lower() else np.dtype(given)
            )
        return DATA_TYPES[given] if given >= 0 else default

    def weight(self, slot: str, channel_axis: int) -> Value:
        """An input that may be stored as codes, with a step for each output channel or for all."""
        steps = self.attributes[WEIGHT_STEPS].get(slot)
        return self[slot] if steps is None else dequantize(self._g, self[slot], steps, channel_axis)

    def channels_first(self, x: Value) -> Value:
        return to_channels_first(self._g, x) if self.nhwc else x

    def own_layout(self, x: Value) -> Value:
        return to_channels_last(self._g, x) if self.nhwc else x

    @property
    def nhwc(self) -> bool:
        return any(
            self.get(name) in ("NHWC", "NDHWC", "NLC") for name in ("data_format", "data_layout")
        )


def dequantize(g: Emitter, codes: Value, steps: Any, axis: int = 0) -> Value:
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


Results: TypeAlias = Value | Mapping[str, Value | Sequence[Value]]
Importer: TypeAlias = Callable[[Emitter, PaddleCall], Results]


def imports(*types: str) -> Callable[[Importer], Importer]:
    """Register an importer. It returns its main result, or its results by slot."""

    def register(importer: Importer) -> Importer:
        @expands(*(f"paddle.{type_}" for type_ in types))
        def expansion(g: Emitter, call: Call) -> list[Value | None]:
            results, slots = importer(g, PaddleCall(g, call)), call.get(OUTPUT_SLOTS)
            if isinstance(results, Value):
                results = {next(slot for slot in (*MAIN_RESULTS, *slots) if slot in slots): results}
            lined: list[Value | None] = []
            for slot, count in slots.items():
                given = results.get(slot, [None] * count)
                lined += [given] if isinstance(given, Value) else given
            return lined

        return importer

    return register
