"""A program: kernels, each a nest of loops that a group of cores runs together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array, DType, Shape
from mlu_sim.isa import Instruction
from mlu_sim.isa.index import Index
from mlu_sim.isa.operands import DRAM, GSRAM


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
class Kernel:
    """One body for cores 0 to `cores` - 1.

    `useful_macs` is how many of its MACs the model asks for, if it also recomputes or pads.
    """

    layer: str
    ops: tuple[str, ...]
    cores: int
    body: tuple[Statement, ...]
    useful_macs: int | None = None


@dataclass(frozen=True)
class Repeat:
    """Run kernels again and again. The offsets of their views may grow with `variable`."""

    variable: str
    count: int
    body: tuple[Kernel | Repeat, ...]


class Run(NamedTuple):
    """One turn of a kernel."""

    number: int  # of the kernel, in the order of the text
    variables: Mapping[str, int]  # of the repeats around it


def kernels_in(
    body: Sequence[Kernel | Repeat], around: tuple[Repeat, ...] = ()
) -> Iterator[tuple[Kernel, tuple[Repeat, ...]]]:
    """Each kernel once, with the repeats around it."""
    for part in body:
        if isinstance(part, Repeat):
            yield from kernels_in(part.body, (*around, part))
        else:
            yield part, around


def runs_of(
    body: Sequence[Kernel | Repeat], number: int = 0, variables: Mapping[str, int] = {}
) -> Iterator[Run]:
    """In the order of time."""
    for part in body:
        if isinstance(part, Repeat):
            for turn in range(part.count):
                yield from runs_of(part.body, number, {**variables, part.variable: turn})
        else:
            yield Run(number, variables)
        number += len(list(kernels_in([part])))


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
    """

    memory: str
    name: str
    dtype: DType
    shape: Shape
    useful_bytes: int | None = None
    kept: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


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

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for kernel, _ in kernels_in(self.body)]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.inputs + self.outputs + self.constants

    @property
    def memory_sizes(self) -> dict[str, int]:
        """The bytes in each memory that a view can name."""
        scratch = {DRAM: self.dram_bytes, GSRAM: self.gsram_bytes}
        return scratch | {buffer.memory: buffer.bytes for buffer in self.buffers}
