"""The instruction set. docs/instructions.md describes it for users."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from mlu_sim.conversion import Function, as_formula
from mlu_sim.dtypes import DType, Shape, sum_type
from mlu_sim.formula import IDENTITY, Formula
from mlu_sim.isa.index import Index
from mlu_sim.isa.operands import SRAM, Box, Tile, View

# Each core has the first four queues, each cluster the next, and the card the last.
Queue: TypeAlias = Literal["load", "move", "compute", "store", "fetch", "exchange"]
QUEUES: tuple[Queue, ...] = get_args(Queue)
Reduction: TypeAlias = Literal["add", "mul", "min", "max"]
Pattern: TypeAlias = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


@dataclass(frozen=True)
class Load:
    """Copy a box into a tile. Positions outside the view become `fill`.

    Where `held` is not 0, it does nothing. It says that earlier loads have brought the tile, in
    slices along its first axis, and the verifier holds them to that.
    """

    out: Tile
    source: Box
    fill: float = 0
    held: Index = False


@dataclass(frozen=True)
class Gather:
    """A load in which each element lies `index * stride` elements further on in memory.

    Indices broadcast to `out`. They lie in -count..count-1, and negative ones count from the end.
    """

    out: Tile
    source: Box
    indices: Tile
    count: int
    stride: int


@dataclass(frozen=True)
class Store:
    """Copy a tile into a box, which lies inside its view."""

    out: Box
    source: Tile


@dataclass(frozen=True)
class Move:
    """Copy a tile into the core's own memory."""

    out: Tile
    source: Tile


@dataclass(frozen=True)
class Map:
    """Apply a function to each element. Inputs broadcast along their axes of size 1."""

    out: Tile
    inputs: tuple[Tile, ...]
    function: Function

    @property
    def formula(self) -> Formula:
        source = self.inputs[0] if self.inputs else self.out
        return as_formula(self.function, source.dtype, self.out.dtype)


@dataclass(frozen=True)
class Accumulating:
    """out = epilogue(result combined with `partial`, *extras)."""

    out: Tile
    partial: Tile | None = field(default=None, kw_only=True)
    epilogue: Formula = field(default=IDENTITY, kw_only=True)
    extras: tuple[Tile, ...] = field(default=(), kw_only=True)

    @property
    def sum_type(self) -> DType:
        raise NotImplementedError


@dataclass(frozen=True)
class Reduce(Accumulating):
    """Reduce formula(*inputs) along the axes on which `out` has size 1.

    Pooling is a reduction of an input whose strides make its windows overlap.
    """

    inputs: tuple[Tile, ...]
    kind: Reduction
    formula: Formula = IDENTITY

    @property
    def sum_type(self) -> DType:
        return self.formula.result_register([tile.dtype for tile in self.inputs])


@dataclass(frozen=True)
class Product(Accumulating):
    """Sums of (x - x_zero) * (w - w_zero) on the matrix unit.

    In MXFP4, each 32 terms of an operand have one of its scales, and a byte of w holds two terms.
    With `w_places`, w holds only two of each four terms, and these say which, in two bits each.
    """

    x: Tile
    w: Tile
    x_zero: Tile | int = field(default=0, kw_only=True)
    w_zero: Tile | int = field(default=0, kw_only=True)
    x_scales: Tile | None = field(default=None, kw_only=True)
    w_scales: Tile | None = field(default=None, kw_only=True)
    w_places: Tile | None = field(default=None, kw_only=True)

    @property
    def is_packed(self) -> bool:
        return bool(self.w_scales or self.w_places)

    @property
    def sum_type(self) -> DType:
        return sum_type(self.x.dtype, self.w.dtype)


@dataclass(frozen=True)
class MatMul(Product):
    """out[..., M, N] from x[..., M, K] and w[..., N, K]. The leading axes broadcast."""


@dataclass(frozen=True)
class Conv(Product):
    """out[batch, *pixels, G, N] from x[batch, *pixels, G, C] and w[G, N, *taps, C]."""

    strides: Shape
    dilations: Shape


@dataclass(frozen=True)
class Collective:
    """Among groups of so many `cards`, which are `spacing` apart. Views count in row-major order.

    all_reduce: each card gets the sources of its group, reduced.
    all_gather: each gets them one after another.
    reduce_scatter: the n-th gets the n-th of their equal parts, reduced.
    all_to_all: the n-th gets those parts one after another.
    """

    out: View
    source: View
    pattern: Pattern
    cards: int
    spacing: int = 1
    kind: Reduction = "add"

    @property
    def reduces(self) -> bool:
        return self.pattern in ("all_reduce", "reduce_scatter")

    @property
    def scatters(self) -> bool:
        """Whether each card gets a part of its own from each source."""
        return self.pattern in ("reduce_scatter", "all_to_all")


@dataclass(frozen=True)
class Send:
    """Each card fills a remote output, on its peer in the stage that starts with the card `to`."""

    out: View
    source: View
    to: int


@dataclass(frozen=True)
class Signal:
    """Count `event` once everything earlier in the queue has finished."""

    queue: Queue
    event: str


@dataclass(frozen=True)
class Wait:
    """Hold the queue: the n-th wait for an event needs its (n - credit)-th signal."""

    queue: Queue
    event: str
    credit: int = 0


@dataclass(frozen=True)
class Barrier:
    """Hold the queue until every earlier kernel has finished on all cores."""

    queue: Queue


Work: TypeAlias = Load | Gather | Store | Move | Map | Reduce | MatMul | Conv
Sync: TypeAlias = Signal | Wait | Barrier
Exchange: TypeAlias = Collective | Send
Instruction: TypeAlias = Work | Sync | Exchange


_QUEUES_OF_COPIES: dict[type, Queue] = {Load: "load", Gather: "load", Move: "move", Store: "store"}


def queue_of(instruction: Instruction) -> Queue:
    if isinstance(instruction, Sync):
        return instruction.queue
    if isinstance(instruction, Exchange):
        return "exchange"
    if isinstance(instruction, Load) and instruction.out.memory == SRAM:
        return "fetch"
    return _QUEUES_OF_COPIES.get(type(instruction), "compute")


def mnemonic_of(instruction: Instruction) -> str:
    if isinstance(instruction, Collective):
        return instruction.pattern
    return type(instruction).__name__.lower()


def tiles_read(instruction: Work) -> list[Tile]:
    tiles: list[Tile] = []
    for name, value in vars(instruction).items():
        if name in ("inputs", "extras"):
            tiles += value
        elif name != "out" and isinstance(value, Tile):
            tiles.append(value)
    return tiles


def tiles_of(instruction: Work) -> list[Tile]:
    written = tile_written(instruction)
    return tiles_read(instruction) + ([written] if written else [])


def tile_written(instruction: Work) -> Tile | None:
    return None if isinstance(instruction, Store) else instruction.out


def box_of(instruction: Work) -> Box | None:
    """What a copy reads or writes in a memory that all cores reach."""
    if isinstance(instruction, Store):
        return instruction.out
    return instruction.source if isinstance(instruction, Load | Gather) else None
