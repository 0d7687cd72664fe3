"""The nodes and the operators of the MLU graph."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias, TypedDict

from mlu_bridges.graph.constants import Constant
from mlu_sim.conversion import Conversion, Function
from mlu_sim.dtypes import DType, Shape
from mlu_sim.formula import IDENTITY, Formula
from mlu_sim.isa import Reduction
from mlu_sim.isa.index import Expression, Index, variables_of
from mlu_sim.isa.notation import Name, renamed
from mlu_sim.lazy import lazy

Layout: TypeAlias = tuple[int, ...]  # the axes in memory, outermost first


def row_major(rank: int) -> Layout:
    return tuple(range(rank))


def channels_last(rank: int) -> Layout:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True)
class Node:
    """A `filter` is a constant that is bound for the matrix unit.

    A constant or an input with a `block` is another tensor in each turn of that block.
    A filter with a `panel` lies in DRAM in panels of so many positions of its innermost axis.
    An input or an output that is `dealt` has other values on each card. An input that is `remote`
    comes from the stage before.
    """

    kind: Literal["tensor", "const", "filter"]
    name: Name
    dtype: DType
    shape: Shape
    layout: Layout
    constant: Constant | None = None
    block: int | None = None
    panel: int | None = None
    dealt: bool = False
    remote: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Origin(TypedDict):
    """What an operator that stands for another takes over from it."""

    layer: str
    ops: tuple[str, ...]


@dataclass(frozen=True)
class Operator:
    out: Name
    # In the user's terms: the operator that this is reported as, and the types fused into it.
    layer: str = field(default="", kw_only=True)
    ops: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def settings(self) -> dict[str, Any]:
        """Its fields by name."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @lazy
    def reads(self) -> tuple[Name, ...]:
        found: list[Name] = []
        for value in self.settings.values():
            if type(value) is Name:
                found.append(value)
            elif type(value) is tuple and value and type(value[0]) is Name:
                found += value
        return tuple(found[1:])  # the first is `out`

    @property
    def variables(self) -> set[str]:
        """The parameters that its fields name."""
        indices = (value for value in self.settings.values() if isinstance(value, Expression))
        return set().union(*map(variables_of, indices))

    @property
    def origin(self) -> Origin:
        return {"layer": self.layer, "ops": self.ops}

    def renamed(self, rename: Callable[[Name], Name]) -> Self:
        return type(self)(**{key: renamed(value, rename) for key, value in self.settings.items()})


@dataclass(frozen=True)
class Map(Operator):
    """A function of each element. The inputs broadcast as in NumPy."""

    inputs: tuple[Name, ...]
    function: Function


@dataclass(frozen=True)
class Affine(Operator):
    """x * scale + bias, with constants. `fold_affine` joins these and makes them maps."""

    x: Name
    scale: Name
    bias: Name


@dataclass(frozen=True)
class Dequantize(Operator):
    """(x - zero) * scale. `propagate_scales` moves these down and makes them maps."""

    x: Name
    scale: float
    zero: int = 0


@dataclass(frozen=True)
class Codes(Operator):
    """The integers behind x, which comes from a Dequantize. `propagate_scales` finds them."""

    x: Name


@dataclass(frozen=True)
class Accumulating(Operator):
    """out = epilogue(result, *extras)."""

    epilogue: Formula = field(default=IDENTITY, kw_only=True)
    extras: tuple[Name, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Reduce(Accumulating):
    """Reduces formula(*inputs). The axes stay, with size 1."""

    inputs: tuple[Name, ...]
    kind: Reduction
    axes: tuple[int, ...]
    formula: Formula = IDENTITY


@dataclass(frozen=True)
class Pool(Accumulating):
    """Over x[batch, channel, *pixels]. The shape of `out` settles the padding at the far end."""

    x: Name
    kind: Reduction
    taps: Shape
    strides: Shape
    dilations: Shape
    pads: Shape


@dataclass(frozen=True)
class Product(Accumulating):
    x: Name
    w: Name
    x_zero: Name | int = field(default=0, kw_only=True)
    w_zero: Name | int = field(default=0, kw_only=True)
    # Where int32 could overflow: the most terms to sum at once. The pieces are added in int64.
    most_terms: int | None = field(default=None, kw_only=True)
    # Where w is stored narrow: the filter is widen(w, *w_extras), in the `wide_type`.
    widen: Formula | None = field(default=None, kw_only=True)
    wide_type: DType | None = field(default=None, kw_only=True)
    w_extras: tuple[Name, ...] = field(default=(), kw_only=True)
    # How many axes of a packed w make up the channels: that of its blocks, and its last ones.
    depth_axes: int = field(default=1, kw_only=True)
    # As in the instruction. Each has an axis for the blocks, and those of w have its rank.
    x_scales: Name | None = field(default=None, kw_only=True)
    w_scales: Name | None = field(default=None, kw_only=True)
    w_places: Name | None = field(default=None, kw_only=True)
    # Of each sum, how many terms count as the model's, if not all do.
    useful_terms: int | None = field(default=None, kw_only=True)

    @property
    def w_parts(self) -> tuple[Name, ...]:
        return (self.w, *self.w_extras, *filter(None, (self.w_scales, self.w_places)))

    @property
    def is_packed(self) -> bool:
        return bool(self.widen) or self.depth_axes > 1

    @property
    def terms_in_a_code(self) -> int:
        """How many terms of the sum an element of the filter stands for."""
        return (2 if self.w_scales else 1) * (2 if self.w_places else 1)


@dataclass(frozen=True)
class MatMul(Product):
    """x[..., M, K] by w[..., N, K]. With a filter as `w` this is an fc."""


@dataclass(frozen=True)
class ExpertMatMul(Product):
    """Each row of x[S, K] by its own expert of w[E, N, K]. An extra [E, 1, N] follows the expert.

    The `table` lists the tiles of rows, each of which meets one expert, in a `TileField` each.
    A tile has at most so many `rows`. An estimate takes the table to hold what is `assumed`.
    """

    table: Name
    rows: int
    assumed: tuple[int, ...]


class TileField(enum.IntEnum):
    START = 0
    ROWS = 1
    EXPERT = 2
    TILES = 3  # how many of the table's are in use


@dataclass(frozen=True)
class Conv(Product):
    """x[batch, channel, *pixels] by w[filter, channel of its group, *taps]."""

    strides: Shape
    dilations: Shape
    pads: Shape


@dataclass(frozen=True)
class Depthwise(Conv):
    """With w[channel, shift, *taps]: a filter for each of several outputs along the last axis."""


@dataclass(frozen=True)
class Attention(Operator):
    """q[..., M, D], k[..., S, D] and v[..., E, S], with a softmax along S that is never stored.

    out = finish(exp(s) by v, the sum of exp(s), *extras), where s = scores(q by k, *masks) less
    its greatest.

    With `rounding`, the operands are integers with the `zeros` of q, k, the weights and v. Then
    the weights themselves meet v, as rounding(`gain` exp(s) / the sum), so rows are taken whole.

    A cache in fewer bits is widened to the type of q: the keys are k_widen(k, *k_scales), and the
    values likewise.

    A query's one of the `sinks` is a further score, whose key has no value.

    The last fields only say what need not be computed, since `scores` hides it. Query i gives no
    weight to a key after i + `lookahead`, before i - `lookbehind`, or from `keys` on.
    """

    q: Name
    k: Name
    v: Name
    scores: Formula
    masks: tuple[Name, ...]
    finish: Formula
    extras: tuple[Name, ...]
    rounding: Formula | None = None
    gain: float = 1
    zeros: tuple[int, ...] = (0, 0, 0, 0)
    k_widen: Formula | None = None
    k_scales: tuple[Name, ...] = ()
    v_widen: Formula | None = None
    v_scales: tuple[Name, ...] = ()
    sinks: Name | None = None
    lookahead: Index | None = None
    lookbehind: int | None = None
    keys: Index | None = None
    pairs: Index | None = None  # of a query and a key, that the model asks of each head
    useful_width: int | None = None  # of the values, if the model takes only their first part

    @property
    def parameters(self) -> set[str]:
        """Those that decide what is computed."""
        return variables_of(self.lookahead or 0) | variables_of(self.keys or 0)


@dataclass(frozen=True)
class Gather(Operator):
    """As numpy.take, or with `along` as numpy.take_along_axis."""

    x: Name
    indices: Name
    axis: int
    along: bool = False


@dataclass(frozen=True)
class Pad(Operator):
    x: Name
    before: Shape
    value: float = 0


@dataclass(frozen=True)
class Concat(Operator):
    inputs: tuple[Name, ...]
    axis: int


@dataclass(frozen=True)
class Append(Operator):
    """`state`, with `new` written into it at a place along an axis. It stays on the card.

    The state is an input, the result is an output, and they share their memory. So many places
    along the axis are then `filled`.
    """

    state: Name
    new: Name
    axis: int
    at: Index
    filled: Index


@dataclass(frozen=True)
class Alias(Operator):
    """Another way to index the memory of `x`. It costs nothing where the layout allows."""

    x: Name


@dataclass(frozen=True)
class Transpose(Alias):
    order: tuple[int, ...]


@dataclass(frozen=True)
class Reshape(Alias):
    pass


@dataclass(frozen=True)
class Slice(Alias):
    starts: Shape
    steps: Shape


@dataclass(frozen=True)
class Broadcast(Alias):
    pass


@dataclass(frozen=True)
class Within(Alias):
    """x, of which the caller knows that it is false from `length` on along its last axis."""

    length: Index
    extent: Index  # no less, and changes more seldom


@dataclass(frozen=True)
class Gapped(Alias):
    """x, of which this card's experts have not written all rows. Its readers are not fused in."""


@dataclass(frozen=True)
class Enter(Operator):
    """Begins a loop, which is all operators up to its `Collect`. The result is the loop's state.

    `needs` is what else the loop reads, so that it is all ready. `number` tells loops apart.
    """

    initial: Name
    needs: tuple[Name, ...]
    turns: int
    number: int


@dataclass(frozen=True)
class Turn(Alias):
    """x[turn : turn + 1], in the loop that has this `state`."""

    state: Name


@dataclass(frozen=True)
class Collect(Operator):
    """Ends a loop: x is the next state. The result joins those of all turns, along axis 0."""

    x: Name
    state: Name


@dataclass(frozen=True)
class Carry(Operator):
    """What a turn of a block starts with: `initial`, and later what the turn before left."""

    initial: Name
    block: int
    number: int  # tells apart those that start alike


@dataclass(frozen=True)
class Leave(Operator):
    """x as the last turn of a block has it. Each turn gives the `carries` their `nexts`."""

    x: Name
    block: int
    carries: tuple[Name, ...]
    nexts: tuple[Name, ...]


@dataclass(frozen=True)
class Exchange(Operator):
    """It needs other cards."""

    x: Name


@dataclass(frozen=True)
class AllReduce(Exchange):
    kind: Reduction = "add"


@dataclass(frozen=True)
class AllGather(Exchange):
    """The result has one more axis in front, for the cards."""


@dataclass(frozen=True)
class Send(Exchange):
    """The result is an output that lies on the next stage, which starts with the card `to`."""

    to: int


def converts(operator: Operator) -> bool:
    """Such work is reported under the layer that it is fused with."""
    return isinstance(operator, Map) and isinstance(operator.function, Conversion)


def keeps_scale(operator: Operator, scale: float) -> bool:
    """Whether it can work on the codes of its input, to be dequantized afterwards."""
    if isinstance(operator, Pool):
        return operator.kind == "max" and scale > 0 and operator.epilogue == IDENTITY
    return isinstance(operator, Alias | Gather)


OPERATORS = (
    Map,
    Affine,
    Dequantize,
    Codes,
    Reduce,
    Pool,
    MatMul,
    ExpertMatMul,
    Conv,
    Depthwise,
    Attention,
    Gather,
    Pad,
    Concat,
    Append,
    Within,
    Gapped,
    Transpose,
    Reshape,
    Slice,
    Broadcast,
    Enter,
    Turn,
    Collect,
    Carry,
    Leave,
    AllReduce,
    AllGather,
    Send,
)
