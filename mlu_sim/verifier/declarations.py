"""What a program declares: its memories, stacks, parameters and repeats."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mlu_sim import limits
from mlu_sim.chip import Chip
from mlu_sim.errors import Error
from mlu_sim.isa.index import CORE, Index, ceil_div, evaluate
from mlu_sim.isa.operands import LOCAL_MEMORIES, NRAM, SCRATCH_MEMORIES, SRAM, WRAM
from mlu_sim.isa.program import Kernel, Program, Repeat
from mlu_sim.verifier.signatures import expect


def capacities(chip: Chip, gsram_bytes: int) -> dict[str, int]:
    """The bytes that tiles may use in each memory."""
    own_sram = chip.sram_bytes - ceil_div(gsram_bytes, chip.clusters)
    return {NRAM: chip.nram_bytes, WRAM: chip.wram_bytes, SRAM: own_sram}


def check_declarations(program: Program) -> None:
    names = Counter(buffer.memory for buffer in program.buffers)
    names.update(stack.memory for stack in program.stacks)
    names.update(LOCAL_MEMORIES + SCRATCH_MEMORIES)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise Error(f"The program has two memories called {repeated[0]!r}.")
    variables = frozenset(program.arguments)
    is_unique = len(variables - {CORE.name}) == len(program.parameters)
    expect(is_unique, "Each parameter has a name of its own.")
    check_arguments(program)
    _check_repeats(program.body, variables)
    for buffer in {(buffer.dtype, buffer.shape): buffer for buffer in program.buffers}.values():
        limits.check_tensor(f"The tensor {buffer.name!r}", buffer.shape, buffer.dtype.itemsize)
    amounts: list[Index | None] = [buffer.useful_bytes for buffer in program.buffers]
    for amount in set(amounts + [kernel.useful_macs for kernel in program.kernels]):
        evaluate(amount or 0, program.arguments)  # which names a variable that is not defined
    expect(min(program.dram_bytes, program.gsram_bytes) >= 0, "Scratch sizes are not negative.")
    expect(
        capacities(program.chip, program.gsram_bytes)[SRAM] >= 0,
        f"Overflow: {program.gsram_bytes:,} bytes of gsram do not fit in the clusters' SRAM.",
    )
    expect(
        sum(program.memory_sizes.values()) <= limits.ESTIMATED_BYTES,
        f"The program needs more DRAM than the limit of {limits.ESTIMATED_BYTES >> 30:,} GiB.",
    )


def check_arguments(program: Program) -> None:
    for parameter in program.parameters:
        low, high = parameter.low, parameter.high
        expect(max(-low, high) < limits.INDEX, f"The range of {parameter.name} is too large.")
        expect(
            low <= parameter.value <= high,
            f"{parameter.name} is {parameter.value:,}, and has to lie from {low:,} to {high:,}.",
        )


def _check_repeats(body: Sequence[Kernel | Repeat], defined: frozenset[str]) -> None:
    for repeat in (part for part in body if isinstance(part, Repeat)):
        expect(repeat.count >= 1 and repeat.body, "A repeat runs a kernel at least once.")
        expect(repeat.variable not in defined, f"{repeat.variable!r} is defined twice.")
        _check_repeats(repeat.body, defined | {repeat.variable})


class Extent(NamedTuple):
    """Of a memory that a view can name."""

    bytes: int
    is_writable: bool


class Reach:
    """What the views of a program may name. A member of a stack is reached only through that."""

    def __init__(self, program: Program) -> None:
        writable = {*SCRATCH_MEMORIES, *(buffer.memory for buffer in program.outputs)}
        self._extents = {
            memory: Extent(size, memory in writable)
            for memory, size in program.memory_sizes.items()
        }
        self._stacks = {stack.memory: stack for stack in program.stacks}
        self._parameters = {own.name: range(own.low, own.high + 1) for own in program.parameters}
        tensors = {buffer.memory for buffer in program.buffers}
        for stack in program.stacks:
            members = set(stack.members)
            is_sole = len(members) == len(stack.members) and members <= tensors
            expect(is_sole, f"The members of {stack.memory} are tensors that no stack has twice.")
            tensors -= members
            extents = {self._extents.pop(member) for member in members}
            expect(len(extents) == 1, f"The members of {stack.memory} have one size and one role.")
            self._extents[stack.memory] = extents.pop()

    def ranges(self, repeats: Sequence[Repeat]) -> dict[str, range]:
        """Of the variables by which a view's offset may grow."""
        return self._parameters | {repeat.variable: range(repeat.count) for repeat in repeats}

    def extent_of(self, memory: str, repeats: Sequence[Repeat]) -> Extent:
        if memory not in self._extents:
            raise Error(f"No input, output, constant or scratch memory is called {memory!r}.")
        if stack := self._stacks.get(memory):
            outermost = [(repeat.variable, repeat.count) for repeat in repeats[:1]]
            expect(
                outermost == [(stack.variable, len(stack.members))],
                f"The stack {memory} is for an outermost repeat with a turn for each member.",
            )
        return self._extents[memory]
