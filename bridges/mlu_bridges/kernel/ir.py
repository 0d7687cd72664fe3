"""A kernel, from its first form to the last before instructions.

At first its stages work on whole tensors. `tile` puts loops round them, `buffer` gives them tiles
to work on, and `pipeline` gives those their banks. Operands are lined up by the names of the axes
that they follow, so a stage means the same for any tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeAlias

from mlu_bridges.graph import Parameter
from mlu_bridges.kernel.dims import Dim
from mlu_sim import isa
from mlu_sim.conversion import Function
from mlu_sim.dtypes import DType, Shape
from mlu_sim.formula import IDENTITY, Formula
from mlu_sim.isa.index import Index, Ints, ceil_div, variables_of
from mlu_sim.isa.notation import Name, renamed
from mlu_sim.lazy import lazy

# Tiles of rows and of columns are dealt to the cores, and those of a sum follow one another on one
# core. A whole axis is never cut.
Role: TypeAlias = Literal["rows", "columns", "sum", "whole"]
Pin: TypeAlias = tuple[tuple[Role, int], ...]  # the size of a tile over all axes with a role
_NO_AXES = frozenset[Name]()


@dataclass(frozen=True)
class Axis:
    """`stop` ends it early. In that, another axis stands for the end of its present tile.

    `start` begins it late. In that, another axis stands for the start of its present tile.

    If it is `listed`, its positions are the items of the kernel's table, and this is what that is
    assumed to hold. An item's rows are shared evenly among the tiles of the axis `within` it.
    """

    name: Name
    size: int
    role: Role
    tile: int | None = None
    stop: Index | None = None
    start: Index | None = None  # only beside a stop
    in_parts: bool = False  # each position is a tile, and a part of the sum. The first is longest.
    listed: tuple[int, ...] = ()

    @lazy
    def extent(self) -> int:
        """Of a full tile."""
        return self.tile or self.size

    @lazy
    def tiles(self) -> int:
        return int(ceil_div(self.size, self.extent))


@dataclass(frozen=True)
class Operand:
    """A tile of it has an axis for each of `dims`, outermost first."""

    name: Name
    dtype: DType
    dims: tuple[Dim, ...]

    @lazy
    def axes(self) -> frozenset[Name]:
        return _NO_AXES.union(*[dim.axes for dim in self.dims])

    def extents(self, tile: Mapping[Name, Ints]) -> list[Ints]:
        return [dim.extent(tile) for dim in self.dims]

    def tile_bytes(self, tile: Mapping[Name, Ints]) -> Ints:
        return math.prod(self.extents(tile)) * self.dtype.itemsize


@dataclass(frozen=True)
class Tensor(Operand):
    """It lies in a memory that all cores reach. Outside its shape it has the value `fill`.

    If it is `held`, earlier kernels have put all its tiles into the cores that need them.
    With a `panel`, its last dim is cut into pieces of that size, and these lie one after another.
    With `indices`, each element lies `index * index_stride` elements further on, as in a gather.
    """

    shape: Shape
    strides: Shape
    memory: Literal["dram", "gsram"] = "dram"
    constant: bool = False
    fill: float = 0
    held: bool = False
    panel: int | None = None
    indices: Name | None = None  # an earlier tensor
    index_count: int = 0
    index_stride: int = 0

    @property
    def stored_strides(self) -> Shape:
        """With panels, the last dim has two: from panel to panel, and within one."""
        if self.panel is None:
            return self.strides
        *outer, width = self.shape
        within = (stride // width * self.panel for stride in self.strides[:-1])
        return (*within, math.prod(outer) * self.panel, 1)

    def stored_extents(self, extents: Sequence[Ints]) -> list[Ints]:
        """Those that go with `stored_strides`."""
        if self.panel is None:
            return list(extents)
        return [*extents[:-1], (extents[-1] + (self.panel - 1)) // self.panel, self.panel]


@dataclass(frozen=True)
class Buffer(Operand):
    """It holds one tile in each bank. A carried one keeps its value from step to step of a sum."""

    memory: Literal["nram", "wram", "sram"] = "nram"
    banks: int = 1
    carried: bool = False


@dataclass(frozen=True)
class Stage:
    out: Name

    @property
    def reads(self) -> tuple[Name, ...]:
        raise NotImplementedError

    def renamed(self, rename: Callable[[Name], Name]) -> Self:
        return type(self)(**{key: renamed(value, rename) for key, value in vars(self).items()})


@dataclass(frozen=True)
class Copy(Stage):
    source: Name

    @property
    def reads(self) -> tuple[Name, ...]:
        return (self.source,)


@dataclass(frozen=True)
class Map(Stage):
    inputs: tuple[Name, ...]
    function: Function

    @property
    def reads(self) -> tuple[Name, ...]:
        return self.inputs


@dataclass(frozen=True)
class Gather(Stage):
    """Each element comes straight from `source`, `index * stride` elements further on."""

    source: Name
    indices: Name
    count: int
    stride: int

    @property
    def reads(self) -> tuple[Name, ...]:
        return self.source, self.indices


@dataclass(frozen=True)
class Accumulating(Stage):
    """out = epilogue(the result over the axes that out lacks, combined with partial, *extras)."""

    partial: Name | None = field(default=None, kw_only=True)
    epilogue: Formula = field(default=IDENTITY, kw_only=True)
    extras: tuple[Name, ...] = field(default=(), kw_only=True)

    @property
    def operands(self) -> tuple[Name, ...]:
        """What the result is computed from."""
        raise NotImplementedError

    @property
    def reads(self) -> tuple[Name, ...]:
        return (*self.operands, *filter(None, [self.partial]), *self.extras)


@dataclass(frozen=True)
class Reduce(Accumulating):
    """Of formula(*inputs). With windows in an input's dims, this is a pool."""

    inputs: tuple[Name, ...]
    kind: isa.Reduction
    formula: Formula = IDENTITY

    @property
    def operands(self) -> tuple[Name, ...]:
        return self.inputs


@dataclass(frozen=True)
class Product(Accumulating):
    """The sum of (x - x_zero) * (w - w_zero), of which the array takes `columns` side by side."""

    x: Name
    w: Name
    columns: Name
    depth: Name  # the summed axis that is no tap
    x_zero: Name | int = field(default=0, kw_only=True)
    w_zero: Name | int = field(default=0, kw_only=True)
    most_terms: int | None = field(default=None, kw_only=True)  # at once; pieces add up in int64
    # As in the instruction. Within a position of the depth, each operand has axes of its own.
    x_scales: Name | None = field(default=None, kw_only=True)
    w_scales: Name | None = field(default=None, kw_only=True)
    w_places: Name | None = field(default=None, kw_only=True)

    @property
    def is_packed(self) -> bool:
        return bool(self.w_scales or self.w_places)

    @property
    def filter_parts(self) -> tuple[Name, ...]:
        """What the array reads from WRAM."""
        return (self.w, *filter(None, (self.w_scales, self.w_places)))

    @property
    def operands(self) -> tuple[Name, ...]:
        others = (own for own in (self.x_zero, self.w_zero, self.x_scales) if isinstance(own, Name))
        return (*self.filter_parts, self.x, *others)


@dataclass(frozen=True)
class MatMul(Product):
    pass


@dataclass(frozen=True)
class Conv(Product):
    """x has a window along each of `pixels`, and w follows their taps."""

    batch: Name
    pixels: tuple[Name, ...]
    groups: Name


@dataclass(frozen=True)
class Exchange(Stage):
    """Of whole tensors. The fields of its kinds are those of the instructions."""

    source: Name

    @property
    def reads(self) -> tuple[Name, ...]:
        return (self.source,)


@dataclass(frozen=True)
class Collective(Exchange):
    pattern: isa.Pattern
    cards: int
    spacing: int = 1
    kind: isa.Reduction = "add"


@dataclass(frozen=True)
class Send(Exchange):
    to: int


@dataclass(frozen=True)
class Loop:
    """Over the tiles along `axes`, numbered with the last axis fastest, from `first` to `stop`.

    They are dealt in turn to `cores` cores, which are `spacing` apart. If the loop is `shared`,
    the operands of a product that do not change in it are fetched once for each cluster.
    """

    name: Name
    axes: tuple[Name, ...]
    body: tuple[Statement, ...] = field(default=(), kw_only=True)
    cores: int = 1
    spacing: int = 1
    shared: bool = False
    first: int = 0
    stop: int | None = None

    def around(self, body: Iterable[Statement]) -> Loop:
        name, axes, cores, spacing = self.name, self.axes, self.cores, self.spacing
        return Loop(name, axes, cores, spacing, self.shared, self.first, self.stop, body=(*body,))


# Only `synchronize`, the last pass, adds waits.
Statement: TypeAlias = Stage | Loop | isa.Sync


@dataclass(frozen=True)
class Kernel:
    axes: tuple[Axis, ...]
    tensors: tuple[Tensor, ...]
    buffers: tuple[Buffer, ...]
    body: tuple[Statement, ...]
    parameters: tuple[Parameter, ...] = ()
    pin: Pin = ()  # what a user asks for, until it is tiled

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        """Kernels are the keys of the search's caches."""
        return hash((self.declarations, self.body))

    @property
    def declarations(self) -> tuple[Parameter | Axis | Operand, ...]:
        return (*self.parameters, *self.axes, *self.tensors, *self.buffers)

    @lazy
    def axis(self) -> dict[Name, Axis]:
        return {axis.name: axis for axis in self.axes}

    @lazy
    def operand(self) -> dict[Name, Tensor | Buffer]:
        return {own.name: own for own in self.tensors} | {own.name: own for own in self.buffers}

    @lazy
    def stages(self) -> list[Stage]:
        return [statement for statement in walk(self.body) if isinstance(statement, Stage)]

    @lazy
    def products(self) -> list[Product]:
        return [stage for stage in self.stages if isinstance(stage, Product)]

    @property
    def exchanges(self) -> bool:
        """Then it does nothing else, and has no tiles."""
        return isinstance(self.body[0], Exchange)

    @lazy
    def filter_parts(self) -> frozenset[Name]:
        return frozenset(name for product in self.products for name in product.filter_parts)

    @lazy
    def factors(self) -> frozenset[Name]:
        """The operands of its products, and what is widened into one."""
        widened = (stage.reads for stage in self.stages if stage.out in self.filter_parts)
        rows = (name for own in self.products for name in (own.x, own.x_scales) if name)
        return self.filter_parts.union(rows, *widened)

    @lazy
    def gathered_from(self) -> frozenset[Name]:
        """The tensors that have no tiles, since each element is fetched by itself."""
        return frozenset(stage.source for stage in self.stages if isinstance(stage, Gather))

    @property
    def tiled_tensors(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.name not in self.gathered_from]

    @lazy
    def written(self) -> frozenset[Name]:
        return frozenset(stage.out for stage in self.stages)

    @lazy
    def tile(self) -> dict[Name, int]:
        """The extent of a full tile along each axis."""
        return {axis.name: axis.extent for axis in self.axes}

    @lazy
    def stops_by(self) -> set[str]:
        """The axes and parameters that decide where a sum starts and ends."""
        edges = (edge for axis in self.axes for edge in (axis.start, axis.stop) if edge)
        return set().union(*map(variables_of, edges))

    @lazy
    def diagonal(self) -> Name | None:
        """The axis along which the sum grows longer and longer, as under a causal mask."""
        ends = (axis.stop or 0 for axis in self.axes if axis.start is None)
        return next(
            (Name(own) for end in ends for own in variables_of(end) if own in self.axis), None
        )

    @lazy
    def listed(self) -> Axis | None:
        return next((axis for axis in self.axes if axis.listed), None)

    @lazy
    def within(self) -> Axis | None:
        """The axis of the rows of a listed item."""
        dims = (dim for tensor in self.tensors for dim in tensor.dims)
        return next((self.axis[dim.axis] for dim in dims if dim.within), None)

    @property
    def is_settled(self) -> bool:
        """Whether it does the same work in every run."""
        return not (self.parameters or self.listed)

    @lazy
    def cores(self) -> int:
        loops = (loop for loop in walk(self.body) if isinstance(loop, Loop))
        return max((loop.cores * loop.spacing for loop in loops), default=1)

    @property
    def may_take_whole_sums(self) -> bool:
        """Whether no user has chosen its tiles, and no sum has to be cut lest it overflow."""
        return not (self.pin or any(product.most_terms for product in self.products))

    def tensor(self, name: Name) -> Tensor:
        return next(tensor for tensor in self.tensors if tensor.name == name)

    def overhangs(self, tensor: Tensor) -> bool:
        """Whether it has windows or padding."""
        sizes = zip(tensor.dims, tensor.shape, strict=True)
        return any(not dim.is_plain or size != self.axis[dim.axis].size for dim, size in sizes)

    def buffer_after(self, tensor: Name) -> Name:
        """That into which its tiles are copied."""
        return next(
            own.out for own in self.stages if isinstance(own, Copy) and own.source == tensor
        )

    def axes_with(self, role: Role) -> list[Axis]:
        return [axis for axis in self.axes if axis.role == role]

    def axes_of(self, *operands: Name) -> list[Name]:
        """Those that any of the operands follows, in the kernel's order."""
        followed = _NO_AXES.union(*[self.operand[name].axes for name in operands])
        return list(filter(followed.__contains__, self.axis))

    def axes_stepped_by(self, stage: Stage) -> list[Name]:
        """Those that it has to be inside loops over. A carried tile outlasts the steps of a sum."""
        operands = stage.out, *stage.reads
        followed = self.axes_of(*operands)
        if self.carried.isdisjoint(operands):
            return followed
        stepped = self.axes_of(*(name for name in operands if name not in self.carried))
        return [name for name in followed if name in stepped or self.axis[name].role != "sum"]

    @lazy
    def carried(self) -> frozenset[Name]:
        return frozenset(buffer.name for buffer in self.buffers if buffer.carried)

    def follows(self, operand: Name, axes: Sequence[Name]) -> bool:
        """Whether the operand changes along any of the axes."""
        return not self._long_axes[operand].isdisjoint(axes)

    @lazy
    def _long_axes(self) -> dict[Name, frozenset[Name]]:
        """By operand."""
        long = {axis.name for axis in self.axes if axis.size > 1}
        return {name: operand.axes & long for name, operand in self.operand.items()}

    def tiles(self, loop: Loop) -> int:
        """How many there are along the loop's axes, whether or not it takes them all."""
        return math.prod([self.axis[name].tiles for name in loop.axes])

    def turns(self, loop: Loop) -> int:
        """How many of those tiles the busiest core gets."""
        return int(ceil_div(self.tiles(loop), loop.cores))

    def with_in_gsram(self, names: Collection[str]) -> Kernel:
        """Those of its tensors. The others stay where they are."""
        moved = (replace(own, memory="gsram") if own.name in names else own for own in self.tensors)
        return replace(self, tensors=tuple(moved)) if names else self

    def with_tensors(self, tensors: Sequence[Tensor]) -> Kernel:
        return replace(self, tensors=tuple(tensors))


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    """Each statement in order, and each loop before its body."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from walk(statement.body)
