"""Pooling, with any number of pixel axes."""

import functools

import numpy as np

from mlu_bridges.builder import Builder, along
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, bridge, only_first_output, valid
from mlu_bridges.window import Window
from mlu_sim.dtypes import FLOAT32, Array
from mlu_sim.isa.index import ceil_div

_UNBOUNDED = 1 << 62


def _window(op: Op) -> Window:
    valid(op[0].rank >= 3, "The input has no pixel axes.")
    return Window.of(op, op.get("kernel_shape", []), may_overhang=True)


@bridge("MaxPool", needs=[only_first_output("the indices")])
def max_pool(graph: Builder, op: Op) -> Node:
    return graph.pool("max", op[0], _window(op))


def _counts(window: Window, pixels: tuple[int, ...], with_padding: bool) -> Array:
    """How many elements each window averages."""
    counts = []
    for i, size in enumerate(pixels):
        starts = np.arange(window.outputs[i]) * window.strides[i] - window.before[i]
        low = 0
        high = size
        if with_padding:
            # With ceil_mode a window can overhang the padding. PyTorch and onnxruntime do not
            # count that part. Only ONNX has dilated windows, and its test cases do.
            dilated = max(window.dilations) > 1
            low = -window.before[i]
            high = _UNBOUNDED if dilated else size + window.after[i]
        first, stop = (
            np.clip(ceil_div(edge - starts, window.dilations[i]), 0, window.taps[i])
            for edge in (low, high)
        )
        count = np.maximum(stop - first, 1)
        counts.append(along(count[:1] if len(set(count)) == 1 else count, i, len(pixels)))
    return np.asarray(functools.reduce(np.multiply, counts), FLOAT32)


@bridge("AveragePool")
def average_pool(graph: Builder, op: Op) -> Node:
    x = op[0]
    window = _window(op)
    sums = graph.pool("add", x, window)
    counts = graph.const(_counts(window, x.shape[2:], op.get("count_include_pad")))
    return graph.map(lambda total, count: total / count, sums, counts, dtype=x.dtype)


@bridge("GlobalAveragePool")
def global_average_pool(graph: Builder, op: Op) -> Node:
    return graph.cast(graph.mean(op[0], range(2, op[0].rank)), op[0].dtype)


@bridge("GlobalMaxPool")
def global_max_pool(graph: Builder, op: Op) -> Node:
    return graph.cast(graph.reduce("max", op[0], range(2, op[0].rank)), op[0].dtype)
