"""Gives a product's weights the format that the user has asked for, and that of the product."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from mlu_bridges.builder import Builder
from mlu_bridges.factors import Factor
from mlu_bridges.graph import Node
from mlu_bridges.graph.constants import Constant, Narrow
from mlu_bridges.weights.rounding import channel_steps, pruned, rounded
from mlu_sim.dtypes import E2M1, E8M0, FLOAT16, DType, bits_of, is_float, largest_finite
from mlu_sim.errors import Error
from mlu_sim.formats import (
    FORMATS,
    MX_BLOCK,
    TERMS_IN_A_BYTE_OF_PLACES,
    Format,
    format_of,
    product_format,
)


def as_asked(graph: Builder, w: Node, channel_axis: int) -> tuple[Node, bool]:
    """Pruned and rounded as the options say, if it is a constant. Also whether it was pruned."""
    weights, precision = w.constant, graph.precision
    if not (weights and w.size and (precision.weights or precision.is_sparse)):
        return w, False
    is_convolution = w.rank - channel_axis > 2
    is_sparse = precision.is_sparse
    if is_sparse and is_convolution and w.shape[1] % TERMS_IN_A_BYTE_OF_PLACES:
        graph.note("Convolutions stay dense unless a group's channels are a multiple of 8.")
        is_sparse = False
    if is_sparse:
        weights = pruned(weights, channel_axis + 1)
    if wanted := precision.weights:
        if wanted.block and is_convolution:
            wider = FORMATS["int8" if wanted.is_integer else "float8"]
            graph.note(f"Convolutions have weights in {wider} and not {wanted}.")
            wanted = wider
        weights = _no_wider_than(graph, weights, wanted, channel_axis)
    return (w if weights is w.constant else graph.const(weights)), is_sparse


def _no_wider_than(graph: Builder, w: Constant, wanted: Format, channel_axis: int) -> Constant:
    stored = w.narrow.codes.dtype if w.narrow else w.dtype
    if bits_of(stored) > bits_of(wanted.element):
        return rounded(w, wanted, channel_axis).widened(w.dtype)
    if stored not in (wanted.element, wanted.twin):
        graph.note(f"Weights that are stored as {stored} are not rounded again to {wanted}.")
    return w


def in_floats(w: Constant, dtype: DType) -> Constant:
    if w.dtype == dtype:
        return w
    if dtype == FLOAT16 and _peak(w) > largest_finite(dtype):
        raise Error("Its weights overflow float16, whose largest value is 65504.")
    stored = w.narrow
    if stored and stored.codes.dtype.itemsize < dtype.itemsize:
        return stored.widened(dtype)
    return w.as_float(dtype)


def _peak(constant: Constant) -> float:
    arrays = (member.array() for member in constant.members)
    return max(float(np.maximum(array.max(), -array.min())) for array in arrays)


def in_format(graph: Builder, w: Constant, to: Format, held_in: DType, channel_axis: int) -> Factor:
    """As codes with a scale for each channel, for an array that takes them in the type `held_in`.

    Weights that are stored in fewer bits stay so, and become such codes on the chip.
    """
    narrow, per_channel = w.narrow, graph.precision.per_channel
    if narrow and _has_such_codes(narrow, to, channel_axis):
        codes, scales = replace(narrow, scale=None), narrow.scale
    elif narrow and bits_of(narrow.codes.dtype) < bits_of(to.element):
        scales = channel_steps(w, to, channel_axis, per_channel)
        codes = replace(narrow, step=scales, recoded=to.element)
    else:
        narrow = rounded(w, to, channel_axis, per_channel)
        codes, scales = replace(narrow, scale=None), narrow.scale
    is_plain = not (codes.parameters or codes.zero)
    is_taken = is_plain and product_format(held_in, codes.codes.dtype) is format_of(held_in)
    constant = (
        codes.codes if is_taken else codes.widened(held_in if is_float(held_in) else to.element)
    )
    return Factor(graph.const(constant), by_row=graph.const(scales) if scales else None)


def _has_such_codes(narrow: Narrow, to: Format, channel_axis: int) -> bool:
    """Whether the format holds its codes exactly, and its scales can be applied after the sum."""
    varies = narrow.scale and max(narrow.scale.shape[channel_axis + 1 :]) > 1
    if varies or narrow.block_axis is not None or isinstance(narrow.zero, Constant):
        return False
    dtype = narrow.codes.dtype
    if is_float(dtype) or not to.is_integer:
        return dtype in (to.element, to.twin)
    own, other = ml_dtypes.iinfo(dtype), ml_dtypes.iinfo(to.element)
    return bool(other.min <= own.min - narrow.zero and own.max - narrow.zero <= other.max)


def is_mxfp4(w: Constant) -> bool:
    """In blocks along its last axis."""
    narrow = w.narrow
    if not (narrow and narrow.scale and narrow.parameters.keys() == {"scale"}):
        return False
    has_all_scales = narrow.scale.shape == (*w.shape[:-1], -(-w.shape[-1] // MX_BLOCK))
    form = narrow.codes.dtype, narrow.scale.dtype, narrow.block_axis, narrow.block
    return has_all_scales and form == (E2M1, E8M0, len(w.shape) - 1, MX_BLOCK)
