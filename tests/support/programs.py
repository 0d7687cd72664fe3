"""Hand-written assembly."""

from dataclasses import fields, is_dataclass, replace

import numpy as np

from mlu_sim.execution import Executable
from mlu_sim.formula import Formula
from mlu_sim.isa.index import Expression, substituted
from mlu_sim.isa.operands import View
from mlu_sim.isa.text import assemble
from mlu_sim.reference.unrolling import kernels_in_turn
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


def written_out(program):
    """Without repeats, stacks or parameters: a kernel for each run, with numbers in their place."""

    def settled(value, known, memories):
        if isinstance(value, Expression):
            return substituted(value, known)
        if isinstance(value, tuple):
            return tuple(settled(item, known, memories) for item in value)
        if isinstance(value, View) and value.memory in memories:
            value = replace(value, memory=memories[value.memory])
        if isinstance(value, Formula) or not is_dataclass(value):
            return value
        names = (field.name for field in fields(value))
        return replace(value, **{n: settled(getattr(value, n), known, memories) for n in names})

    kernels = []
    for kernel, known in kernels_in_turn(program):
        stacks = (stack for stack in program.stacks if stack.variable in known)
        memories = {stack.memory: stack.members[known[stack.variable]] for stack in stacks}
        kernels.append(replace(settled(kernel, known, memories), by_turn=()))
    outputs = settled(program.outputs, program.arguments, {})
    return replace(program, outputs=outputs, body=tuple(kernels), stacks=(), parameters=())
