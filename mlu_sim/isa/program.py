"""A program: kernels, each a nest of loops that a group of cores runs together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from mlu_sim.chip import Chip
from mlu_sim.dtypes import INT32, UINT8, Array, DType, Shape
from mlu_sim.isa import Exchange, Instruction
from mlu_sim.isa.index import TABLE, Index, evaluate
from mlu_sim.isa.operands import DRAM, GSRAM, View


@dataclass(frozen=True)
class Let:
    """Name a value for the rest of the block."""

    name: str
    value: Index


@dataclass(frozen=True)
class Loop:
    """Run `body` with `variable` from 0 to count - 1. The count may differ between cores."""

    variable: str
    count: Index
    body: tuple[Statement, ...]


Statement: TypeAlias = Instruction | Let | Loop


@dataclass(frozen=True)
class Table:
    """Integers that a kernel reads from memory as it starts, and that its indices may look up.

    Timing without a run takes them to be the `assumed` ones.
    """

    memory: str
    offset: int
    assumed: tuple[int, ...]

    @property
    def view(self) -> View:
        return View(self.memory, self.offset, INT32, (len(self.assumed),), (1,))

    def read(self, memory: Array) -> tuple[int, ...]:
        """From the contents of its memory."""
        first, end = self.view.span
        return tuple(memory.reshape(-1).view(UINT8)[first:end].view(INT32).tolist())


@dataclass(frozen=True)
class Kernel:
    """One body for cores 0 to `cores` - 1.

    `useful_macs` is how many of its MACs the model asks for, if it also recomputes or pads.
    `by_turn` has its layer in each turn of the outermost repeat, if that differs between turns.
    """

    layer: str
    ops: tuple[str, ...]
    cores: int
    body: tuple[Statement, ...]
    useful_macs: Index | None = None
    by_turn: tuple[str, ...] = ()
    table: Table | None = None

    @property
    def exchanges(self) -> list[Exchange]:
        """A kernel that has any has nothing else, but for its barrier."""
        return [statement for statement in self.body if isinstance(statement, Exchange)]

    @property
    def table_variables(self) -> dict[str, Array]:
        return {TABLE.name: np.array(self.table.assumed, np.int64)} if self.table else {}

    def with_entries(self, values: tuple[int, ...]) -> Kernel:
        assert self.table
        return replace(self, table=replace(self.table, assumed=values))


@dataclass(frozen=True)
class Repeat:
    """Run kernels again and again. The offsets of their views may grow with `variable`."""

    variable: str
    count: int
    body: tuple[Kernel | Repeat, ...]


class Run(NamedTuple):
    """One run of a kernel."""

    number: int  # of the kernel, in the order of the text
    variables: Mapping[str, int]  # of the repeats around it, and the program's parameters


def kernels_in(
    body: Sequence[Kernel | Repeat], around: tuple[Repeat, ...] = ()
) -> Iterator[tuple[Kernel, tuple[Repeat, ...]]]:
    """Each kernel once, with the repeats around it."""
    for part in body:
        if isinstance(part, Repeat):
            yield from kernels_in(part.body, (*around, part))
        else:
            yield part, around


def runs_of(program: Program) -> Iterator[Run]:
    """In the order of time."""

    def runs(body: Sequence[Kernel | Repeat], number: int, known: dict[str, int]) -> Iterator[Run]:
        for part in body:
            if isinstance(part, Kernel):
                yield Run(number, known)
                number += 1
                continue
            for turn in range(part.count):
                yield from runs(part.body, number, known | {part.variable: turn})
            number += sum(1 for _ in kernels_in(part.body))

    return runs(program.body, 0, program.arguments)


def instructions_in(body: Sequence[Statement]) -> Iterator[Instruction]:
    for statement in body:
        if isinstance(statement, Loop):
            yield from instructions_in(statement.body)
        elif not isinstance(statement, Let):
            yield statement


@dataclass(frozen=True)
class Buffer:
    """A row-major tensor in DRAM. Views call it `memory`, and users `name`.

    `useful_bytes` is how many the model has, if the compiler has padded or repeated them. An output
    that is `kept` stays on the card between runs: it starts as its caller left it.
    One that is `dealt` has other values on each card, so the host's array has an axis for those.
    One that is `remote` passes between two stages of a pipeline, and the host never sees it.
    """

    memory: str
    name: str
    dtype: DType
    shape: Shape
    useful_bytes: Index | None = None
    kept: bool = False
    dealt: bool = False
    remote: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Stack:
    """A name for one of several equal tensors: in each turn of a repeat, that turn's member."""

    memory: str
    variable: str  # of an outermost repeat
    members: tuple[str, ...]


@dataclass(frozen=True)
class Parameter:
    """A number that any index may name. Its `value` is given with a run, from `low` to `high`."""

    name: str
    low: int
    high: int
    value: int


@dataclass(frozen=True)
class Program:
    chip: Chip
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    constants: tuple[Buffer, ...]
    dram_bytes: int
    gsram_bytes: int
    body: tuple[Kernel | Repeat, ...]
    # The constants' values by memory. Timing needs none, so they are computed on demand.
    data: Mapping[str, Callable[[], Array]] = field(default_factory=dict, compare=False)
    stacks: tuple[Stack, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    cards: int = 1  # that run it together
    dealt_data: Mapping[str, Callable[[int], Array]] = field(default_factory=dict, compare=False)

    def on_card(self, card: int) -> Program:
        """With that card's values of the dealt constants among its `data`."""
        own = {memory: partial(values, card) for memory, values in self.dealt_data.items()}
        return replace(self, data={**self.data, **own})

    def shape_on_host(self, buffer: Buffer) -> Shape:
        return (self.cards, *buffer.shape) if buffer.dealt else buffer.shape

    @property
    def arguments(self) -> dict[str, int]:
        return {parameter.name: parameter.value for parameter in self.parameters}

    def with_arguments(self, values: Mapping[str, int]) -> Program:
        """Those that it has no parameter for are passed over."""
        parameters = (
            replace(own, value=values.get(own.name, own.value)) for own in self.parameters
        )
        return replace(self, parameters=tuple(parameters))

    def useful_bytes(self, buffer: Buffer) -> int:
        if buffer.useful_bytes is None:
            return buffer.bytes
        return min(max(int(evaluate(buffer.useful_bytes, self.arguments)), 0), buffer.bytes)

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for kernel, _ in kernels_in(self.body)]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.inputs + self.outputs + self.constants

    @property
    def memory_sizes(self) -> dict[str, int]:
        """The bytes in each memory that a view can name, besides the stacks."""
        scratch = {DRAM: self.dram_bytes, GSRAM: self.gsram_bytes}
        return scratch | {buffer.memory: buffer.bytes for buffer in self.buffers}
