"""Quantized checkpoints: the keys of a `quantization_config`, and what each method stores."""

import fnmatch
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
)

from lite_mlu.language.weights.matrices import EACH, Piece, StoredMatrix
from mlu_bridges.graph.constants import Constant, Narrow
from mlu_sim.chip import describe_invalid
from mlu_sim.dtypes import (
    E2M1,
    E4M3,
    E8M0,
    FLOAT16,
    FLOAT32,
    INT32,
    INT64,
    UINT2,
    UINT4,
    UINT8,
    Array,
)
from mlu_sim.errors import Error
from mlu_sim.formats import MX_BLOCK
from mlu_sim.isa.index import ceil_div

_WORD_BITS = 32
_CODES = {2: UINT2, 4: UINT4, 8: UINT8}
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight channels lies
_Names = Annotated[list[str], BeforeValidator(lambda names: names or [])]


class Quantized(NamedTuple):
    weights: Narrow
    order: Constant | None = None  # if its inputs are shuffled: which comes at each place


class Method(BaseModel):
    """Its fields are the keys that decide what is stored. Others say how that was found."""

    model_config = ConfigDict(frozen=True, defer_build=True)
    mark: ClassVar[str]  # the suffix of a tensor that only a quantized matrix has

    modules_to_not_convert: _Names = Field(
        default=[],
        validation_alias=AliasChoices("modules_to_not_convert", "ignore", "ignored_layers"),
    )
    lm_head: Literal[False] = False

    def covers(self, stored: StoredMatrix) -> bool:
        if stored.checkpoint.lists_tensors:
            return self.is_marked(stored)
        name = stored.matrix.name.replace(EACH, "0")
        return not any(_names_it(own, name) for own in self.modules_to_not_convert)

    def is_marked(self, stored: StoredMatrix) -> bool:
        return bool(stored.find(self.mark))

    def read(self, stored: StoredMatrix, sums_outputs: bool) -> Quantized:
        """With `sums_outputs` it will be used transposed, so scales should run that way."""
        raise NotImplementedError


def _names_it(pattern: str, name: str) -> bool:
    """Whole parts of the name, with wildcards. A regular expression counts only with its `.*`."""
    if pattern.startswith("re:"):
        pattern = pattern[3:].replace(".*", "*").replace("\\", "").strip("^$")
    if "*" not in pattern:
        return f".{pattern}." in f".{name}."
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


class _Float8(Method):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    fmt: Literal["e4m3"] = "e4m3"
    is_by_channel: bool = False

    def is_marked(self, stored: StoredMatrix) -> bool:
        return stored.dtype_of("weight", FLOAT32) == E4M3

    def read(self, stored: StoredMatrix, sums_outputs: bool) -> Quantized:
        shape = outputs, inputs = stored.matrix.outputs, stored.matrix.inputs
        codes = stored.constant(E4M3, shape, np.asarray, Piece("weight", shape, (E4M3,)))
        suffix = "weight_scale_inv" if stored.find("weight_scale_inv") else "weight_scale"
        dtype = stored.dtype_of(suffix, FLOAT32)
        if self.weight_block_size is None:
            found = stored.find(suffix)
            own = found.shape if found else (outputs if self.is_by_channel else 1, 1)
            rows = outputs if outputs in own else 1
            piece = Piece(suffix, own if np.prod(own) == rows else (outputs, 1))
            scales = stored.constant(dtype, (rows, 1), lambda x: x.reshape(rows, 1), piece)
            return Quantized(Narrow(codes, scales))
        # The chip takes blocks along the sum, so the scales are repeated along the other axis.
        summed, other = (0, 1) if sums_outputs else (1, 0)
        blocks = self.weight_block_size
        counts = ceil_div(outputs, blocks[0]), ceil_div(inputs, blocks[1])
        spread = (counts[0], inputs) if sums_outputs else (outputs, counts[1])

        def repeated(by_block: Array) -> Array:
            return by_block.take(np.arange(shape[other]) // blocks[other], other)

        scales = stored.constant(dtype, spread, repeated, Piece(suffix, counts))
        axis = len(codes.shape) - 2 + summed
        return Quantized(Narrow(codes, scales, block_axis=axis, block=blocks[summed]))


class _InGroups(Method):
    mark = "qweight"

    bits: Literal[2, 4, 8] = Field(default=4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: Literal[-1] | PositiveInt = Field(
        default=128, validation_alias=AliasChoices("group_size", "q_group_size")
    )

    def group_of(self, stored: StoredMatrix) -> int:
        return stored.matrix.inputs if self.group_size < 0 else self.group_size

    def words(self, count: int) -> int:
        return int(ceil_div(count * self.bits, _WORD_BITS))

    def fields(self, words: Array) -> Array:
        """Those of each word side by side, the lowest bits first."""
        shifts = np.arange(0, 8, self.bits, dtype=UINT8)
        every = np.ascontiguousarray(words).view(UINT8)[..., None] >> shifts & (1 << self.bits) - 1
        return np.asarray(every.reshape(len(words), -1))

    def zeros_of(self, words: Array) -> Array:
        """As [group, output]."""
        raise NotImplementedError

    def with_scales(self, stored: StoredMatrix, codes: Constant) -> Narrow:
        outputs, group = stored.matrix.outputs, self.group_of(stored)
        shape = outputs, ceil_div(stored.matrix.inputs, group)
        dtype = stored.dtype_of("scales", FLOAT16)
        scales = stored.constant(dtype, shape, np.transpose, Piece("scales", shape[::-1]))
        packed = Piece("qzeros", (shape[1], self.words(outputs)), (INT32,))
        zeros = stored.constant(UINT8, shape, lambda x: self.zeros_of(x).T[:outputs], packed)
        if shape[1] == 1:
            return Narrow(codes, scales, zeros)
        return Narrow(codes, scales, zeros, len(codes.shape) - 1, group)


class _Awq(_InGroups):
    bits: Literal[4] = Field(default=4, validation_alias=AliasChoices("bits", "w_bit"))
    version: Literal["gemm", "GEMM"] = Field(
        default="gemm", validation_alias=AliasChoices("version", "format")
    )
    zero_point: Literal[True] = True

    def zeros_of(self, words: Array) -> Array:
        return self.fields(words).reshape(*words.shape, -1)[..., _AWQ_ORDER].reshape(len(words), -1)

    def read(self, stored: StoredMatrix, sums_outputs: bool) -> Quantized:
        shape = outputs, inputs = stored.matrix.outputs, stored.matrix.inputs
        packed = Piece("qweight", (inputs, self.words(outputs)), (INT32,))
        codes = stored.constant(UINT4, shape, lambda x: self.zeros_of(x).T[:outputs], packed)
        return Quantized(self.with_scales(stored, codes))


class _Gptq(_InGroups):
    desc_act: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        default="gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] | None = None
    dynamic: Annotated[dict[str, Any], Field(max_length=0)] | None = None

    def zeros_of(self, words: Array) -> Array:
        """The first format stores one less."""
        zeros: Array = self.fields(words) + (self.checkpoint_format == "gptq")
        return zeros & (1 << self.bits) - 1

    def read(self, stored: StoredMatrix, sums_outputs: bool) -> Quantized:
        shape = outputs, inputs = stored.matrix.outputs, stored.matrix.inputs
        in_order = np.arange(inputs) // self.group_of(stored)
        has_groups = self.desc_act or stored.find("g_idx")
        groups = [Piece("g_idx", (inputs,), (INT32, INT64))] * bool(has_groups)

        def order_of(groups: Array = in_order) -> Array:
            order = np.argsort(groups, kind="stable") if self.desc_act else np.arange(inputs)
            if (groups[order] != in_order).any():
                raise Error(
                    f"The g_idx of {stored.matrix.name} do not fit group_size and desc_act."
                )
            return order

        def unpack(words: Array, *groups: Array) -> Array:
            return self.fields(words.T)[:, order_of(*groups)]

        packed = Piece("qweight", (self.words(inputs), outputs), (INT32,))
        codes = stored.constant(_CODES[self.bits], shape, unpack, packed, *groups)
        order = stored.constant(INT32, (inputs,), order_of, *groups) if self.desc_act else None
        return Quantized(self.with_scales(stored, codes), order)


class _Mxfp4(Method):
    mark = "blocks"

    def covers(self, stored: StoredMatrix) -> bool:
        return stored.matrix.is_one_stack and super().covers(stored)

    def read(self, stored: StoredMatrix, sums_outputs: bool) -> Quantized:
        shape = outputs, inputs = stored.matrix.outputs, stored.matrix.inputs
        if inputs % MX_BLOCK:
            raise Error(f"In MXFP4, {stored.matrix.name} needs whole blocks of {MX_BLOCK} inputs.")
        blocks = outputs, inputs // MX_BLOCK
        packed = Piece("blocks", (*blocks, MX_BLOCK // 2), (UINT8,))

        def unpack(pairs: Array) -> Array:
            return np.stack([pairs & 15, pairs >> 4], -1).reshape(shape).view(E2M1)

        codes = stored.constant(E2M1, shape, unpack, packed)
        in_bytes = stored.constant(UINT8, packed.shape, np.asarray, packed)
        exponents = Piece("scales", blocks, (UINT8,))
        scales = stored.constant(E8M0, blocks, lambda x: x.view(E8M0), exponents)
        return Quantized(Narrow(codes, scales, block_axis=2, block=MX_BLOCK, in_bytes=in_bytes))


_METHODS: Mapping[str, type[Method]] = {
    "awq": _Awq,
    "compressed-tensors": _Float8,
    "fbgemm_fp8": _Float8,
    "fp8": _Float8,
    "gptq": _Gptq,
    "mxfp4": _Mxfp4,
}


def read_quantization(given: Mapping[str, Any]) -> Method:
    kind = str(given.get("quant_method")).lower()
    if kind not in _METHODS:
        raise Error(f"Its quant_method {kind!r} is not one of {', '.join(_METHODS)}.")
    keys = {**given, "is_by_channel": kind == "fbgemm_fp8"}
    try:
        return _METHODS[kind].model_validate(keys | _compressed(keys))
    except ValidationError as invalid:
        raise Error(f"In its quantization_config: {describe_invalid(invalid)}") from None


class _Scheme(BaseModel):
    model_config = ConfigDict(defer_build=True)

    num_bits: Literal[8]
    type: Literal["float"]
    strategy: Literal["tensor", "channel", "block"]
    block_structure: tuple[PositiveInt, PositiveInt] | None = None


class _Group(BaseModel):
    model_config = ConfigDict(defer_build=True)

    weights: _Scheme


class _Compressed(BaseModel):
    model_config = ConfigDict(defer_build=True)

    format: Literal["float-quantized", "naive-quantized"]
    config_groups: Annotated[dict[str, _Group], Field(min_length=1, max_length=1)]
    transform_config: Annotated[dict[str, Any], Field(max_length=0)] | None = None


def _compressed(keys: Mapping[str, Any]) -> dict[str, Any]:
    """compressed-tensors says the same of float8 in other words."""
    if keys["quant_method"] != "compressed-tensors":
        return {}
    (group,) = _Compressed.model_validate(keys).config_groups.values()
    scheme = group.weights
    return {
        "weight_block_size": scheme.block_structure,
        "is_by_channel": scheme.strategy == "channel",
    }
