"""Hand-written assembly."""

import numpy as np

from mlu_sim.execution import Executable
from mlu_sim.isa.text import assemble
from mlu_sim.verifier import verify

# Each of two cores doubles and increments its four rows of x, two at a time.
DOUBLER = """\
input x, "x", float32, [8, 16]
output y, "y", float32, [8, 16]
kernel "double", ["Mul"], cores=2
  loop i, 2
    let row, 4*core + 2*i
    wait load, "free", credit=1
    load nram[0]:float32[2, 16] by [16, 1], x[0]:float32[8, 16] by [16, 1] @ [row, 0]
    signal load, "loaded"
    wait compute, "loaded"
    map nram[0]:float32[2, 16] by [16, 1], [nram[0]:float32[2, 16] by [16, 1]], \
{a -> b = mul(a, 2.0); c = add(b, 1.0)}
    signal compute, "computed"
    wait store, "computed"
    store y[0]:float32[8, 16] by [16, 1] @ [row, 0], nram[0]:float32[2, 16] by [16, 1]
    signal store, "free"
  end
end
"""


def run_text(text, **inputs):
    return Executable(verify(assemble(text))).run(inputs)


def run_instruction(instruction, result, *arrays):
    """One vector instruction on whole arrays. In its text, {0} is the result and {1} an input."""
    size = arrays[0].size
    dtypes = [np.dtype(result), *(array.dtype for array in arrays)]
    tiles = [f"nram[{8 * size * i}]:{dtype}[{size}] by [1]" for i, dtype in enumerate(dtypes)]
    boxes = [f"m{i}[0]:{dtype}[{size}] by [1] @ [0]" for i, dtype in enumerate(dtypes)]
    lines = [
        f'{"input" if i else "output"} m{i}, "m{i}", {dtype}, [{size}]'
        for i, dtype in enumerate(dtypes)
    ]
    lines += [
        'kernel "k", [], cores=1',
        *(f"load {t}, {b}" for t, b in zip(tiles[1:], boxes[1:], strict=True)),
    ]
    lines += ["signal load, a", "wait compute, a", instruction.format(*tiles), "signal compute, b"]
    lines += ["wait store, b", f"store {boxes[0]}, {tiles[0]}", "end"]
    return run_text("\n".join(lines), **{f"m{i}": array for i, array in enumerate(arrays, 1)})["m0"]
