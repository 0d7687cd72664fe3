"""A program: kernels, each a nest of loops that a group of cores runs together."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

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
    """One body for cores 0 to `cores` - 1. Tiles do not outlive it."""

    layer: str
    ops: tuple[str, ...]
    cores: int
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Buffer:
    """A row-major tensor in DRAM. Views call it `memory`, and users `name`."""

    memory: str
    name: str
    dtype: DType
    shape: Shape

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
    kernels: tuple[Kernel, ...]
    # The constants' values by memory. Timing needs none, so they are computed on demand.
    data: Mapping[str, Callable[[], Array]] = field(default_factory=dict, compare=False)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.inputs + self.outputs + self.constants

    @property
    def memory_sizes(self) -> dict[str, int]:
        """The bytes in each memory that a view can name."""
        scratch = {DRAM: self.dram_bytes, GSRAM: self.gsram_bytes}
        return scratch | {buffer.memory: buffer.bytes for buffer in self.buffers}
