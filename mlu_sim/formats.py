"""The number formats. The chip's rates and energies, the options and the docs derive from this."""

import enum
from dataclasses import dataclass

from mlu_sim.dtypes import (
    BFLOAT16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT4,
    INT8,
    INT16,
    UINT8,
    UINT16,
    DType,
    bits_of,
    is_float,
)
from mlu_sim.formula import Term, apply


class Use(enum.Flag):
    """Each is an option of that name."""

    PRECISION = enum.auto()  # a matrix unit may multiply it
    WEIGHTS = enum.auto()
    CACHE = enum.auto()


@dataclass(frozen=True)
class Format:
    name: str
    element: DType
    uses: Use
    mac_picojoules: float = 0  # assumed, for a chip that does not say
    twin: DType | None = None  # an element that goes through the same multipliers
    block: int | None = None  # so many terms of a sum share a scale
    block_scale: DType | None = None

    @property
    def bits(self) -> float:
        """Of a value, with its share of a block's scale."""
        share = bits_of(self.block_scale) / self.block if self.block and self.block_scale else 0
        return bits_of(self.element) + share

    @property
    def is_integer(self) -> bool:
        return not is_float(self.element)

    @property
    def has_scales(self) -> bool:
        return self.element not in FLOATS

    def __str__(self) -> str:
        return self.name


MX_BLOCK = 32
MX_HEADROOM = 4  # the greatest power of two that an E2M1 holds
_ANY_USE = Use.PRECISION | Use.WEIGHTS | Use.CACHE
FORMATS = {
    own.name: own
    for own in (
        Format("float32", FLOAT32, Use.PRECISION, 4.6),
        Format("float16", FLOAT16, Use.PRECISION, 1.5),
        Format("bfloat16", BFLOAT16, Use.PRECISION, 1.2),
        Format("int16", INT16, Use.PRECISION, 1.0, twin=UINT16),
        Format("int8", INT8, _ANY_USE, 0.3, twin=UINT8),
        Format("float8", E4M3, _ANY_USE, 0.4, twin=E5M2),
        Format("mxfp4", E2M1, Use.PRECISION | Use.WEIGHTS, 0.15, block=MX_BLOCK, block_scale=E8M0),
        Format("int4", INT4, Use.WEIGHTS, block=32, block_scale=FLOAT16),
    )
}
MXFP4 = FORMATS["mxfp4"]
# 2:4 weights keep two of each four terms. A byte holds the places of four that are kept.
SPARSE_GROUP, SPARSE_KEPT = 4, 2
TERMS_IN_A_BYTE_OF_PLACES = 8


def formats_for(use: Use) -> list[Format]:
    return [own for own in FORMATS.values() if use in own.uses]


_MULTIPLIED = {
    dtype: own
    for own in formats_for(Use.PRECISION)
    for dtype in (own.element, own.twin)
    if dtype is not None
}


def format_of(element: DType) -> Format | None:
    """That in which a matrix unit could multiply it."""
    return _MULTIPLIED.get(element)


def product_format(x: DType, w: DType) -> Format | None:
    """That in which the matrix unit multiplies two operands. MXFP4 filters come in pairs."""
    left, right = format_of(x), format_of(w)
    if left is MXFP4:
        return left if w == UINT8 else None
    if left and right and left.is_integer and right.is_integer:
        return left if x.itemsize >= w.itemsize else right
    return left if left is right else None


def float4_value(code: Term) -> Term:
    """Of an E2M1, from its four bits as a number. The sizes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    is_negative = code >= 8.0
    rank = apply("select", is_negative, code - 8.0, code)
    size = (rank * 0.5).max(rank - 2.0).max(rank * 2.0 - 8.0)
    return apply("select", is_negative, -size, size)
