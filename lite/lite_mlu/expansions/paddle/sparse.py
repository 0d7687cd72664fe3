"""The 1 x 1 convolution whose filter Paddle-Lite's optimizer has stored without its zeros."""

import numpy as np

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from lite_mlu.expansions.paddle.products import fused_activation, window_of
from mlu_sim.dtypes import FLOAT32, Array
from mlu_sim.errors import Error

_ALIGNMENT = 4  # of the entries of a single output channel


@imports("sparse_conv2d")
def sparse_conv(g: Emitter, op: PaddleCall) -> Value:
    x = op["Input"]
    op.choice("data_format", "NCHW", "AnyLayout")
    values, ends, jumps = (g.read(op[slot]) for slot in ("NonZeroWeights", "OcNonZeros", "Diffs"))
    if values.dtype != FLOAT32:
        raise Error(f"Its weights are {values.dtype}, and lite-mlu reads only float32 ones.")
    steps, rest = np.divmod(jumps, values.itemsize * x.shape[2] * x.shape[3])
    together = 2 if op.get("flag_semi", 0) else 1
    dense = _dense(values, ends, steps, op.get("first_ic", 0), together, x.shape[1])
    if dense is None or rest.any():
        raise Error(f"Its filter was packed for another size of input than {list(x.shape[1:])}.")
    w = g.const(dense[..., None, None])
    bias = op.optional("Bias") and g("Reshape", op["Bias"], [-1])
    return fused_activation(g, op, g("Conv", x, w, bias, **window_of(op, x, w)))


def _dense(
    values: Array, ends: Array, steps: Array, first: int, together: int, channels: int
) -> Array | None:
    """[output, input]. So many outputs `together` share a list of entries, which `ends` at a count.

    Each entry's step leads to the next one's input. A list's last one leads there from `first`.
    """
    dense = np.zeros((len(ends), channels), FLOAT32)
    start, channel = 0, first
    for outputs, end in zip(
        np.split(dense, range(together, len(ends), together)), ends, strict=False
    ):
        if end > start:
            inputs = channel + np.cumsum([0, *steps[start : end - 1]])
            if inputs.min() < 0 or inputs.max() >= channels:
                return None
            own = values[start * together :][: len(inputs) * len(outputs)]
            outputs[:, inputs] = own.reshape(len(inputs), len(outputs)).T
            channel = first + steps[end - 1]
        start = end + (-end % _ALIGNMENT if together == 1 else 0)
    return dense
