"""Writes the quantizers of `precision` round the products, and after results that stay narrow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.network.options import Options, ScaleEntry, WeightEntry
from lite_mlu.planning.precision.filters import (
    CONVOLUTIONS,
    Filter,
    checksum,
    nudges_of,
    steps_of,
    usable,
)
from mlu_bridges.builder import along
from mlu_bridges.graph.constants import Constant
from mlu_bridges.precision import Precision
from mlu_sim.dtypes import FLOAT32, INT8, UINT8, Array, DType, value_range
from mlu_sim.errors import Error
from mlu_sim.formats import FORMATS, Format

RESULT = "y"
_ANY_RANGE = -1.0, 3.0


class Site(NamedTuple):
    layer: str
    role: str  # as the scale table's `operand`


Key: TypeAlias = tuple[str, str, str]  # a site, and a format


@dataclass(frozen=True)
class Recipe:
    scales: Mapping[Key, ScaleEntry] = field(default_factory=dict)
    roundings: Mapping[Key, WeightEntry] = field(default_factory=dict)
    guesses: bool = False  # any scales will do, since only cycles are wanted
    on_host: bool = False  # the host rounds too, to show what the chip would compute
    leaves_tokens: bool = False  # even then, rows that find their own scales stay in floats
    storage: Format | None = None  # of results that can stay narrow
    # The layers whose results do, each with its channels' axis. None: not known yet.
    stored: Mapping[str, int | None] | None = None

    @property
    def rounds_anything(self) -> bool:
        return self.guesses or bool(self.scales)

    @staticmethod
    def of(options: Options, precision: Precision) -> "Recipe":
        default = precision.default
        is_fixed = default and not precision.finds_scales(default)
        narrows = options.narrow_activations and is_fixed and default is not FORMATS["float32"]
        needs_scales = any(own.is_integer for own in options.formats) and not precision.per_token
        return Recipe(
            {(own.layer, own.operand, own.format): own for own in options.scales},
            {(own.layer, own.operand, own.format): own for own in options.roundings},
            guesses=needs_scales and not options.scales,
            storage=default if narrows else None,
        )


class Product(NamedTuple):
    x: Value
    w: Value
    bias: Value | None
    filter: Filter | None  # if w is a constant
    multiply: Callable[..., Value]  # emits the operator, on these operands or on others


class _Coding(NamedTuple):
    dtype: DType
    scale: float
    zero: int
    factors: tuple[float, ...]


def _divided(g: Emitter, x: Value, factors: tuple[float, ...], axis: int | None) -> Value:
    x = x if x.dtype == FLOAT32 else g("Cast", x, to=FLOAT32)
    return g("Mul", x, along(1 / np.array(factors, FLOAT32), axis, x.rank)) if factors else x


class Rounder:
    """For one walk. A value is quantized once for all the products that want it alike."""

    def __init__(self, recipe: Recipe, precision: Precision) -> None:
        self.recipe, self._precision = recipe, precision
        self._listed = {layer for layer, role, _ in recipe.scales if role != RESULT}
        self._rounded: dict[tuple[str, _Coding], Value] = {}
        self.stored_values: set[str] = set()  # by node

    def covers(self, layer: str) -> bool:
        """A branch that calibration never took has no scales, and stays in floats."""
        wanted = bool(self._precision.calibrated(layer))
        return wanted and (self.recipe.guesses or layer in self._listed)

    def result(self, g: Emitter, layer: str, value: Value) -> Value:
        """As its readers get it."""
        storage = self.recipe.storage
        axis = (self.recipe.stored or {})[layer]
        assert storage
        if not storage.is_integer:
            return g("lite.Store", value, to=storage.element)
        if not (self.recipe.guesses or (layer, RESULT, storage.name) in self.recipe.scales):
            return value
        coding = self._coding(Site(layer, RESULT), storage, value, axis)
        real = rounded = self._round(g, value, coding, axis)
        if coding.factors:
            real = g("Mul", rounded, along(np.array(coding.factors, FLOAT32), axis, value.rank))
        self._rounded[real.tensor.name, coding] = rounded
        self.stored_values.add(real.tensor.name)
        return real

    def product(self, g: Emitter, sites: Sequence[Site], product: Product) -> Value:
        """`sites` are those of its two operands."""
        x, w, bias, filter_, multiply = product
        if not self.covers(sites[0].layer):
            w = g.const(self._int4_weights(sites[1], filter_)) if filter_ else w
            return multiply(*filter(None, (x, w, bias)))
        dtype = x.dtype
        x, w, lack = self._operands(g, sites, x, w, filter_)
        bias = g("Cast", bias, to=FLOAT32) if bias and dtype != FLOAT32 else bias
        if filter_ and lack is not None and filter_.kind in CONVOLUTIONS:
            bias, lack = g("Add", bias, lack) if bias else g.const(lack), None
        out = multiply(*filter(None, (x, w, bias)))
        if filter_ and lack is not None:
            out = g("Add", out, lack * np.float32(filter_.attributes.get("alpha", 1)))
        return out if dtype == FLOAT32 else g("Cast", out, to=dtype)

    def _operands(
        self, g: Emitter, sites: Sequence[Site], x: Value, w: Value, filter_: Filter | None
    ) -> tuple[Value, Value, Array | None]:
        """Both as dequantized codes, and what the result then lacks in each output channel."""
        number_format = self._precision.of(sites[0].layer)
        assert number_format
        axis = filter_.channel_axis if filter_ else None
        axis = None if axis is None or x.constant else axis % x.rank
        x, factors = self._operand(g, sites[0], number_format, x, axis)
        if filter_ is None:
            return x, self._operand(g, sites[1], number_format, w, None)[0], None
        entry = self.recipe.roundings.get((*sites[1], number_format.name))
        weights, bias = self._weights(filter_, number_format.element, factors, entry)
        return x, g.const(weights), bias

    def _int4_weights(self, site: Site, filter_: Filter) -> Constant:
        """As calibration rounded them, if it did. Otherwise they are left to the bridges."""
        entry = self.recipe.roundings.get((*site, "int4"))
        narrow = (
            filter_.in_blocks() if entry and self._precision.weights is FORMATS["int4"] else None
        )
        if not (entry and narrow and narrow.scale) or entry.checksum != checksum(
            narrow.scale.array()
        ):
            return filter_.weights

        def nudged(codes: Array) -> Array:
            return np.asarray(codes.astype(INT8) + nudges_of(entry, codes.shape)).astype(
                codes.dtype
            )

        codes = narrow.codes.derived(entry, narrow.codes.dtype, narrow.codes.shape, nudged)
        return filter_.turned(replace(narrow, codes=codes).widened(filter_.weights.dtype))

    def _operand(
        self, g: Emitter, site: Site, number_format: Format, x: Value, axis: int | None
    ) -> tuple[Value, tuple[float, ...]]:
        if x.constant:
            whole = Filter.of("MatMul", {}, x.constant.reshaped((x.constant.size,)))
            codes, _ = self._weights(whole, number_format.element, (), None)
            return g.const(codes.reshaped(x.shape)), ()
        coding = self._coding(site, number_format, x, axis)
        if axis == x.rank - 1 and self._precision.scales_each_token(site.layer):
            return self._by_tokens(g, x, coding.factors), coding.factors
        return self._round(g, x, coding, axis), coding.factors

    def _by_tokens(self, g: Emitter, x: Value, factors: tuple[float, ...]) -> Value:
        """On the chip, the product itself rounds each row."""
        key = x.tensor.name, _Coding(FLOAT32, 0, 0, factors)
        if key not in self._rounded:
            x = _divided(g, x, factors, x.rank - 1)
            if self.recipe.on_host and not self.recipe.leaves_tokens:
                peaks = g("ReduceMax", g("Abs", x), np.array([-1]), keepdims=1)
                steps = g("Max", g("Div", peaks, 127.0), float(np.finfo(FLOAT32).tiny))
                x = g("Mul", g("Round", g("Div", x, steps)), steps)
            self._rounded[key] = x
        return self._rounded[key]

    def _coding(self, site: Site, number_format: Format, x: Value, axis: int | None) -> _Coding:
        entry = self.recipe.scales.get((*site, number_format.name))
        if not (entry or self.recipe.guesses):
            raise Error(
                f"The scale table has no {number_format} range for its operand {site.role}. "
                "Calibrate again."
            )
        low, high = (entry.low, entry.high) if entry else _ANY_RANGE
        low, high = min(low, 0), max(high, 0)  # padding and relu need an exact 0
        # They mean the same, and onnxruntime's optimizer fails on some models with signed ones.
        unsigned = self.recipe.on_host and number_format.element == INT8
        least, most = value_range(dtype := UINT8 if unsigned else number_format.element)
        scale = float(usable(np.array((high - low) / (most - least))))
        # No factor is above 1, so the range also holds a value that cannot take them.
        fits = entry and axis is not None and len(entry.factors) == x.shape[axis]
        factors = entry.factors if entry and fits else ()
        return _Coding(dtype, scale, int(least - round(low / scale)), factors)

    def _round(self, g: Emitter, x: Value, coding: _Coding, axis: int | None) -> Value:
        key = x.tensor.name, coding
        if key not in self._rounded:
            x = _divided(g, x, coding.factors, axis)
            parameters = np.array(coding.scale, FLOAT32), np.array(coding.zero, coding.dtype)
            codes = g("QuantizeLinear", x, *parameters)
            self._rounded[key] = g("DequantizeLinear", codes, *parameters)
        return self._rounded[key]

    def _weights(
        self, filter_: Filter, dtype: DType, factors: tuple[float, ...], entry: WeightEntry | None
    ) -> tuple[Constant, Array | None]:
        """The factors that the other operand was divided by multiply them."""
        by_term = filter_.by_term(np.array(factors, FLOAT32)) if factors else np.float32(1)
        scaled = filter_.matrices.derived(
            ("times", factors), FLOAT32, filter_.shape, lambda w: w.astype(FLOAT32) * by_term
        )
        per_channel = self._precision.per_channel
        shape = (*filter_.shape[:2], 1) if per_channel else (1, 1, 1)
        if self.recipe.guesses:  # they differ, as real ones do
            steps = Constant.of(np.arange(1, np.prod(shape) + 1, dtype=FLOAT32).reshape(shape))
        else:
            step = "steps", dtype, per_channel
            steps = scaled.derived(step, FLOAT32, shape, lambda w: steps_of(w, dtype, per_channel))
        own = entry if entry and entry.checksum == checksum(steps.array()) else None

        def encode(matrices: Array) -> Array:
            codes = np.rint(matrices / steps.array())
            codes += nudges_of(own, codes.shape) if own else 0
            return np.asarray(codes.clip(*value_range(dtype)).astype(dtype))

        codes = scaled.derived(("codes", dtype, steps, own), dtype, filter_.shape, encode)
        weights = codes.dequantized(steps.array(), np.zeros((1, 1, 1), dtype), FLOAT32)
        return filter_.restored(weights), np.array(own.bias, FLOAT32) if own and own.bias else None
