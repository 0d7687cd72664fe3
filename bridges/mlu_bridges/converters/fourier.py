"""The short-time Fourier transform, as a product of the frames with a table of waves."""

import operator

import numpy as np

from mlu_bridges import products
from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, bridge, constant, constraint, valid
from mlu_sim import limits
from mlu_sim.dtypes import INT32

_LONGEST_FRAME = 4096


def _frame_length(op: Op) -> int:
    if op.optional(3):
        return int(op.constant(3).item())
    return op[2].size if op.optional(2) else op[0].shape[1]


@constraint(f"A frame must have at most {_LONGEST_FRAME:,} samples.")
def _short_frames(op: Op) -> str | None:
    return f"it has {_frame_length(op):,}" if _frame_length(op) > _LONGEST_FRAME else None


@bridge("STFT", needs=[constant("The step and the length of a frame", 1, 3), _short_frames])
def stft(graph: Builder, op: Op) -> Node:
    x = op[0]
    batch, samples, parts = (*x.shape, 1)[:3]  # a complex signal has two parts
    step, length = int(op.constant(1).item()), _frame_length(op)
    valid(step > 0 and 0 < length <= samples, "The frames do not fit the signal.")
    count = (samples - length) // step + 1
    limits.check_tensor("The frames", [batch, count, length], INT32.itemsize)
    places = np.add.outer(np.arange(count) * step, np.arange(length)).astype(INT32)
    frames = graph.gather(graph.reshape(x, (batch, samples, parts)), graph.const(places), 1)
    if window := op.optional(2):
        frames = graph.map(operator.mul, frames, graph.reshape(window, (length, 1)))
    bins = length // 2 + 1 if op.get("onesided", 1) else length
    waves = np.fft.fft(np.eye(length))[:bins]
    factors = np.stack([waves, 1j * waves][:parts], -1)
    table = np.stack([factors.real, factors.imag], 1).reshape(2 * bins, length * parts)
    rows = graph.reshape(frames, (batch, count, length * parts))
    sums = products.float_matmul(graph, rows, graph.const(table.astype(x.dtype)))
    return graph.reshape(graph.cast(sums, x.dtype), (batch, count, bins, 2))
