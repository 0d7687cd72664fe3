"""The instruction set's meaning, one instruction and one core at a time, in plain NumPy.

It shares nothing with the simulator's execution: no traces, no forwarding and no native code.
"""

import itertools
import math
import operator
from dataclasses import replace

import numpy as np

from mlu_sim import isa
from mlu_sim.errors import Error
from mlu_sim.formula import Ref
from mlu_sim.index import evaluate
from mlu_sim.program import Let, Loop

STEPS = {
    "copy": lambda x: x,
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "eq", "lt", "le", "xor")
    },
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "sqrt", "exp", "log", "tanh")},
    "div": lambda a, b: a / b if np.result_type(a, b).kind == "f" else np.trunc(a / b).astype(int),
    "erf": np.vectorize(math.erf, [np.float32]),
    "erfc": np.vectorize(math.erfc, [np.float32]),
    "round": np.rint,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "select": np.where,
}
COMBINE = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def widened(array):
    kind = np.asarray(array).dtype.kind
    return array if kind == "b" else np.asarray(array, np.int64 if kind in "iu" else np.float32)


def compute(formula, inputs):
    values = list(map(widened, inputs))
    for step in formula.steps:
        args = [values[arg.position] if isinstance(arg, Ref) else arg for arg in step.args]
        if step.op == "saturate" and step.dtype.kind in "iu":
            args = [np.clip(np.rint(args[0]), np.iinfo(step.dtype).min, np.iinfo(step.dtype).max)]
        values.append(
            widened(STEPS[step.op](*args) if step.dtype is None else args[0].astype(step.dtype))
        )
    return values[-1]


def unrolled(body, cores):
    """Each instruction in order, with each core's variables, or None for a core that idles."""
    for statement in body:
        if isinstance(statement, Let):
            cores = [
                own and own | {statement.name: int(evaluate(statement.value, own))} for own in cores
            ]
        elif isinstance(statement, Loop):
            counts = [evaluate(statement.count, own) if own else 0 for own in cores]
            for turn in range(max(counts)):
                inner = [
                    own | {statement.variable: turn} if turn < n else None
                    for own, n in zip(cores, counts, strict=True)
                ]
                yield from unrolled(statement.body, inner)
        else:
            yield statement, cores


def steps_of(kernel):
    return unrolled(kernel.body, [{"core": core} for core in range(kernel.cores)])


def run_plainly(program, inputs):
    memories = {name: np.zeros(size, np.uint8) for name, size in program.memory_sizes.items()}
    given = {b.memory: inputs[b.name] for b in program.inputs} | {
        m: get() for m, get in program.data.items()
    }
    memories |= {name: np.frombuffer(array.tobytes(), np.uint8) for name, array in given.items()}
    for kernel in program.kernels:
        local = {}  # tiles do not outlive their kernel
        for instruction, cores in steps_of(kernel):
            for variables in filter(None, cores if not isinstance(instruction, isa.Sync) else ()):
                with np.errstate(all="ignore"):
                    Core(program.chip, memories, local, variables).execute(instruction)
    return {b.name: memories[b.memory].view(b.dtype).reshape(b.shape) for b in program.outputs}


class Core:
    def __init__(self, chip, memories, local, variables):
        self.chip, self.memories, self.local, self.variables = chip, memories, local, variables

    def numbers(self, indices):
        return [int(evaluate(index, self.variables)) for index in indices]

    def array(self, memory, operand):
        offset, *shape = self.numbers([operand.offset, *operand.shape])
        strides = [stride * operand.dtype.itemsize for stride in operand.strides]
        return np.ndarray(shape, operand.dtype, memory, offset, strides)

    def tile(self, tile):
        core = self.variables["core"]
        owner = tile.memory, core // self.chip.cores_per_cluster if tile.memory == "sram" else core
        if owner not in self.local:
            self.local[owner] = np.full(getattr(self.chip, f"{tile.memory}_bytes"), 0xAB, np.uint8)
        return self.array(self.local[owner], tile)

    def positions(self, box, tile):
        axes = zip(self.numbers(box.origin), self.numbers(tile.shape), strict=True)
        return np.ix_(*(np.arange(start, start + size) for start, size in axes))

    def execute(self, work):
        match work:
            case isa.Load(out, box, fill):
                at, view = (
                    self.positions(box, out),
                    self.array(self.memories[box.view.memory], box.view),
                )
                clipped = [np.clip(i, 0, n - 1) for i, n in zip(at, view.shape, strict=True)]
                inside = math.prod(a == b for a, b in zip(at, clipped, strict=True))
                self.tile(out)[...] = np.where(
                    inside, view[tuple(clipped)], np.array(fill).astype(view.dtype)
                )
            case isa.Store(box, source):
                self.array(self.memories[box.view.memory], box.view)[
                    self.positions(box, source)
                ] = self.tile(source)
            case isa.Gather(out, box, indices, count, stride):
                if ((self.tile(indices) < -count) | (self.tile(indices) >= count)).any():
                    raise Error("An index is out of range.")
                whole = replace(
                    box.view, shape=(*box.view.shape, count), strides=(*box.view.strides, stride)
                )
                view = self.array(self.memories[whole.memory], whole)
                self.tile(out)[...] = view[(*self.positions(box, out), self.tile(indices))]
            case isa.Move(out, source):
                self.tile(out)[...] = self.tile(source)
            case isa.Map(out, inputs):
                self.tile(out)[...] = compute(work.formula, map(self.tile, inputs))
            case isa.Reduce(out, inputs, kind, formula):
                values = compute(formula, map(self.tile, inputs))
                axes = tuple(axis for axis, size in enumerate(self.numbers(out.shape)) if size == 1)
                self.finish(work, COMBINE[kind].reduce(values, axes, keepdims=True), kind)
            case isa.MatMul():
                x, w = self.factors(work)
                self.finish(work, x @ np.swapaxes(w, -1, -2), "add")
            case isa.Conv():
                self.finish(work, self.convolve(work, *self.factors(work)), "add")

    def factors(self, work):
        pairs = (work.x, work.x_zero), (work.w, work.w_zero)
        return [
            widened(self.tile(t)) - (z if isinstance(z, int) else self.tile(z)) for t, z in pairs
        ]

    def convolve(self, work, x, w):
        sums, pixels = 0, self.numbers(work.out.shape[1:-2])
        for tap in itertools.product(*map(range, w.shape[2:-1])):
            axes = zip(tap, work.dilations, work.strides, pixels, strict=True)
            window = x[
                (slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes))
            ]
            sums = sums + np.einsum("...gc,gnc->...gn", window, w[(slice(None), slice(None), *tap)])
        return sums

    def finish(self, work, result, kind):
        if work.partial:
            result = COMBINE[kind](self.tile(work.partial), result)
        self.tile(work.out)[...] = compute(work.epilogue, [result, *map(self.tile, work.extras)])
