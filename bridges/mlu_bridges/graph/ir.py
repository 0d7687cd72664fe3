"""The MLU graph: the nodes and operators of one subgraph, which run as one fused op."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias, TypedDict

from mlu_bridges.graph.constants import Constant
from mlu_sim.conversion import Function
from mlu_sim.dtypes import INT64, DType, Shape, sum_type
from mlu_sim.formula import IDENTITY, Formula, register_of
from mlu_sim.isa import Reduction
from mlu_sim.isa.notation import Name

Layout: TypeAlias = tuple[int, ...]  # the axes in memory, outermost first


def row_major(rank: int) -> Layout:
    return tuple(range(rank))


def channels_last(rank: int) -> Layout:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True)
class Node:
    """A `filter` is a constant that is bound for the matrix unit."""

    kind: Literal["tensor", "const", "filter"]
    name: Name
    dtype: DType
    shape: Shape
    layout: Layout
    constant: Constant | None = None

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
    def reads(self) -> list[Name]:
        found: list[Name] = []
        for value in vars(self).values():
            if type(value) is Name:
                found.append(value)
            elif type(value) is tuple and value and type(value[0]) is Name:
                found += value
        return found[1:]  # the first is `out`

    @property
    def origin(self) -> Origin:
        return {"layer": self.layer, "ops": self.ops}

    def renamed(self, rename: Callable[[Name], Name]) -> Self:
        def visit(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(visit, value))
            return rename(value) if isinstance(value, Name) else value

        return type(self)(**{key: visit(value) for key, value in vars(self).items()})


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
    # Where w is stored narrow: the filter is widen(w, *w_extras), in the type of x.
    widen: Formula | None = field(default=None, kw_only=True)
    w_extras: tuple[Name, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class MatMul(Product):
    """x[..., M, K] by w[..., N, K]. With a filter as `w` this is an fc."""

    depth_axes: int = field(default=1, kw_only=True)  # how many axes of a narrow w make up K
    padding: int = field(default=0, kw_only=True)  # of K, to fill the last block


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
    its greatest. Query i gives no weight to a key after i + `lookahead`.
    """

    q: Name
    k: Name
    v: Name
    scores: Formula
    masks: tuple[Name, ...]
    finish: Formula
    extras: tuple[Name, ...]
    lookahead: int | None = None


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
    Conv,
    Depthwise,
    Attention,
    Gather,
    Pad,
    Concat,
    Transpose,
    Reshape,
    Slice,
    Broadcast,
)


@dataclass(frozen=True)
class Graph:
    """Operators are in an order in which they can run. Inputs and outputs are row-major."""

    nodes: Mapping[Name, Node]
    inputs: Mapping[str, Name]  # by the user's name for them, as are the outputs
    outputs: Mapping[str, Name]
    operators: tuple[Operator, ...]

    def __hash__(self) -> int:
        return hash((tuple(self.nodes.values()), self.operators))

    def users(self) -> defaultdict[Name, set[Name | None]]:
        """For each node, the results of the operators that read it, and None if it is an output."""
        found: defaultdict[Name, set[Name | None]] = defaultdict(set)
        for operator in self.operators:
            for name in operator.reads:
                found[name].add(operator.out)
        for name in self.outputs.values():
            found[name].add(None)
        return found

    def sum_type(self, operator: Operator) -> DType:
        """The type in which an operator accumulates."""
        if isinstance(operator, Product) and operator.most_terms:
            return INT64
        if isinstance(operator, Product):
            return sum_type(self.nodes[operator.x].dtype, self.nodes[operator.w].dtype)
        if isinstance(operator, Reduce):
            return operator.formula.result_register([self.nodes[n].dtype for n in operator.inputs])
        assert isinstance(operator, Pool)
        return register_of(self.nodes[operator.x].dtype)

    def with_operators(self, operators: Iterable[Operator]) -> Graph:
        """With only the operators and nodes that the outputs need."""
        kept = live(list(operators), self.outputs.values())
        used = {name for op in kept for name in (op.out, *op.reads)} | set(self.inputs.values())
        nodes = {name: node for name, node in self.nodes.items() if name in used}
        return replace(self, nodes=nodes, operators=tuple(kept))


def live(operators: Sequence[Operator], needed: Iterable[Name]) -> list[Operator]:
    wanted = set(needed)
    kept = []
    for operator in reversed(operators):
        if operator.out in wanted:
            wanted.update(operator.reads)
            kept.append(operator)
    return kept[::-1]


def extract(
    nodes: Mapping[Name, Node],
    operators: Sequence[Operator],
    inputs: Mapping[str, Name],
    outputs: Mapping[str, Name],
) -> Graph:
    """Some operators as a graph of their own. Names are given afresh, so equal parts are equal."""
    names: dict[Name, Name] = {}

    def rename(name: Name) -> Name:
        return names.setdefault(name, Name(f"{nodes[name].kind[0]}{len(names)}"))

    inputs = {label: rename(name) for label, name in inputs.items()}
    renamed = tuple(operator.renamed(rename) for operator in operators)
    outputs = {label: rename(name) for label, name in outputs.items()}
    own = {new: replace(nodes[old], name=new) for old, new in names.items()}
    return Graph(own, inputs, outputs, renamed)
