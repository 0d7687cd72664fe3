"""What converters build the MLU graph with. It works out shapes; layouts are chosen later."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.graph import Layout, Node, Operator, row_major
from mlu_bridges.graph.constants import Constant
from mlu_bridges.graph.diagonals import Diagonals
from mlu_bridges.precision import Precision
from mlu_bridges.refusals import Refusal, require, valid
from mlu_bridges.techniques import Techniques
from mlu_bridges.weights import moves
from mlu_bridges.weights.packing import Packed, packed
from mlu_bridges.window import Window
from mlu_sim import limits
from mlu_sim.chip import Chip
from mlu_sim.conversion import Function
from mlu_sim.dtypes import FLOAT32, FLOATS, STORED, Array, DType, Shape, is_float, value_range
from mlu_sim.errors import Error
from mlu_sim.formula import IDENTITY, Formula, Operand, Term, apply
from mlu_sim.isa import Reduction
from mlu_sim.isa.notation import Name

# A reduction to fewer results than this for each core is worth doing in two stages.
_RESULTS_PER_CORE = 64
_LONG_REDUCTION = 1 << 15
_MOST_PIECES = 256
_MAY_BE_FUSED = ops.MatMul, ops.Map, ops.Affine, ops.Reshape, ops.Gather, ops.Transpose


class Coded(NamedTuple):
    """Says of a tensor that it equals (codes - zero) * scale, for codes of this type."""

    dtype: DType
    scale: float
    zero: int


class Lookup(NamedTuple):
    """Of matrices that data picks from a constant."""

    matrices: Node
    indices: Node


class Builder:
    def __init__(
        self,
        chip: Chip,
        precision: Precision | None = None,
        techniques: Techniques | None = None,
        expert_skew: float = 0,
    ) -> None:
        self.chip = chip
        self.expert_skew = expert_skew  # that an estimate assumes
        self.precision = precision or Precision()
        self.techniques = techniques or Techniques()
        self.nodes: dict[Name, Node] = {}
        self.operators: dict[Name, Operator] = {}  # by their results, in order
        self.layer, self.layer_type = "", ""  # the user's operator that is being converted
        self.block: int | None = None  # that whose body is being converted
        self.notes: list[str] = []  # where that operator departs from what the options ask
        self.lookups: dict[Name, Lookup] = {}  # by their results
        self._constants: dict[tuple[Constant, Layout, int | None], Node] = {}

    def note(self, sentence: str) -> None:
        self.notes.append(sentence)

    def tensor(self, dtype: DType, shape: Sequence[int], may_be_fused: bool = False) -> Node:
        """One that may be fused away has no limit on its size yet."""
        shape = tuple(map(int, shape))
        limits.check_tensor("The result", shape, 0 if may_be_fused else dtype.itemsize)
        return self._named("tensor", dtype, shape, row_major(len(shape)))

    def _named(self, kind: Literal["tensor", "const", "filter"], *fields: Any) -> Node:
        name = Name(f"n{len(self.nodes)}")
        self.nodes[name] = Node(kind, name, *fields)
        return self.nodes[name]

    def const(self, value: Constant | Array, filter_layout: Layout | None = None) -> Node:
        """A constant, or a filter if it has a layout for the matrix unit."""
        constant = value if isinstance(value, Constant) else Constant.of(np.asarray(value))
        block = self.block if constant.turns else None
        key = constant, filter_layout or (), block
        if key not in self._constants:
            dtype, shape = constant.dtype, tuple(map(int, constant.shape))
            is_dense = not isinstance(constant, Diagonals)
            limits.check_tensor("The result", shape, dtype.itemsize * is_dense)
            layout = filter_layout or row_major(len(shape))
            fields = dtype, shape, layout, constant, block
            self._constants[key] = self._named("filter" if filter_layout else "const", *fields)
        return self._constants[key]

    def add(
        self,
        kind: Callable[..., Operator],
        dtype: DType,
        shape: Sequence[int],
        *args: Any,
        **named: Any,
    ) -> Node:
        """Append an operator. Nodes among its arguments are replaced by their names."""
        if dtype not in STORED.values():
            raise Refusal(f"The chip does not store {dtype}.")
        if not math.prod(shape):
            return self.const(np.zeros(shape, dtype))
        out = self.tensor(dtype, shape, kind in _MAY_BE_FUSED)
        args = _names(args)
        named = {key: _names(value) for key, value in named.items()}
        operator = kind(out.name, *args, layer=self.layer, ops=(self.layer_type,), **named)
        for node in (self.nodes[name] for name in operator.reads):
            if node.dtype not in STORED.values():
                raise Refusal(f"The chip does not store {node.dtype}.")
            found = f"Here an input has the shape {list(node.shape)}."
            require(node.size, "An input may be empty only if the result is.", found)
        self.operators[out.name] = operator
        return out

    def map(
        self, function: Callable[..., Operand], *inputs: Node, dtype: DType | None = None
    ) -> Node:
        """Apply a function of terms to each element. The type is that of the first input."""
        literals = {
            i: value for i, node in enumerate(inputs) if (value := scalar(node)) is not None
        }
        if len(literals) == len(inputs):
            del literals[0]
        kept = [node for i, node in enumerate(inputs) if i not in literals]

        def with_literals(*terms: Term) -> Operand:
            rest = iter(terms)
            return function(
                *(
                    terms[0].literal(literals[i]) if i in literals else next(rest)
                    for i in range(len(inputs))
                )
            )

        formula = Formula.of(with_literals, len(kept))
        return self.add(ops.Map, dtype or inputs[0].dtype, broadcast(inputs), tuple(kept), formula)

    def apply(self, function: Function, inputs: Sequence[Node], dtype: DType) -> Node:
        return self.add(ops.Map, dtype, broadcast(inputs), tuple(inputs), function)

    def cast(self, x: Node, dtype: DType) -> Node:
        if x.dtype == dtype:
            return x
        if x.constant and x.dtype in FLOATS and dtype in FLOATS:
            return self.const(x.constant.as_float(dtype))
        return self.apply(IDENTITY, [x], dtype)

    def where(self, condition: Node, yes: Node, no: Node) -> Node:
        return self.map(functools.partial(apply, "select"), condition, yes, no, dtype=yes.dtype)

    def affine(self, x: Node, scale: Array, bias: Array, dtype: DType) -> Node:
        """x * scale + bias, where both broadcast to x."""
        if (scale == 1).all() and not bias.any():
            return self.cast(x, dtype)
        factors = (self.const(factor.astype(FLOAT32)) for factor in (scale, bias))
        shape = broadcast_shapes(x.shape, scale.shape, bias.shape)
        return self.add(ops.Affine, dtype, shape, x, *factors)

    def dequantize(self, codes: Node, scale: float, zero: int, dtype: DType) -> Node:
        return self.add(ops.Dequantize, dtype, codes.shape, codes, scale, zero)

    def coded(self, x: Node) -> Coded | None:
        """How x was dequantized, if it was, and has only been moved since."""
        since: list[Operator] = []
        while isinstance(source := self.operators.get(x.name), ops.Alias | ops.Pool | ops.Gather):
            since.append(source)
            x = self.nodes[source.x]
        if not isinstance(source, ops.Dequantize):
            return None
        kept = all(ops.keeps_scale(operator, source.scale) for operator in since)
        return Coded(self.nodes[source.x].dtype, source.scale, source.zero) if kept else None

    def codes(self, x: Node, coded: Coded) -> Node:
        """The integers behind x."""
        return self.add(ops.Codes, coded.dtype, x.shape, x)

    def reduce(self, kind: Reduction, x: Node, axes: Sequence[int]) -> Node:
        """The axes stay, with size 1. The result has the type of the accumulator."""
        long = [axis for axis in sorted(axes) if x.shape[axis] != 1]
        shape = [1 if axis in long else size for axis, size in enumerate(x.shape)]
        if not x.size:
            dtype = IDENTITY.result_register([x.dtype])
            return self.const(np.full(shape, neutral(kind, x.dtype), dtype))
        few = math.prod(shape) < _RESULTS_PER_CORE * self.chip.cores
        if len(long) > 1 and few and x.size >= _LONG_REDUCTION * math.prod(shape) ** 0.5:
            return self.reduce(kind, self.reduce(kind, x, long[1:]), long[:1])
        if len(long) == 1 and (pieces := self._pieces(x, long[0])) > 1:
            before, after = x.shape[: long[0]], x.shape[long[0] + 1 :]
            split = self.reshape(x, (*before, pieces, x.shape[long[0]] // pieces, *after))
            return self.reshape(
                self.reduce(kind, self.reduce(kind, split, [long[0] + 1]), long), shape
            )
        dtype = IDENTITY.result_register([x.dtype])
        return self.add(ops.Reduce, dtype, shape, (x,), kind, tuple(long))

    def _pieces(self, x: Node, axis: int) -> int:
        """In how many equal pieces to reduce a long axis, if the others leave cores idle."""
        length = x.shape[axis]
        if length < 2 * _LONG_REDUCTION or x.size // length >= self.chip.cores:
            return 1
        return max(count for count in range(1, _MOST_PIECES + 1) if length % count == 0)

    def mean(self, x: Node, axes: Sequence[int]) -> Node:
        count = math.prod(x.shape[axis] for axis in axes)
        return self.map(lambda total: total / count, self.reduce("add", x, axes))

    def pool(self, kind: Reduction, x: Node, window: Window) -> Node:
        dtype = FLOAT32 if kind == "add" else x.dtype
        window = window.within(x.shape[2:])
        if halves := window.separated(x.shape[2:]):
            return self.pool(kind, self.pool(kind, x, halves[0]), halves[1])
        geometry = window.taps, window.strides, window.dilations, window.before
        return self.add(ops.Pool, dtype, (*x.shape[:2], *window.outputs), x, kind, *geometry)

    def gather(self, x: Node, indices: Node, axis: int) -> Node:
        gathered = self._gathered(x, indices, axis)
        if x.constant and (x.rank, axis) == (3, 0) and not indices.constant:
            self.lookups[gathered.name] = Lookup(x, indices)
        return gathered

    def _gathered(self, x: Node, indices: Node, axis: int) -> Node:
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        narrow = x.constant.narrow if x.constant and indices.size else None
        if narrow and is_known(indices) and (picked := self._picked(x, indices, axis)):
            return self.reshape(picked, shape)
        if narrow and axis < x.rank - 1 and (table := packed(narrow)):
            return self._rows_of(table, x, indices, axis)
        return self.add(ops.Gather, x.dtype, shape, x, indices, axis)

    def _picked(self, x: Node, indices: Node, axis: int) -> Node | None:
        assert x.constant and indices.constant
        places = indices.constant.array().ravel()
        valid(
            ((-x.shape[axis] <= places) & (places < x.shape[axis])).all(),
            "An index is out of range.",
        )
        if x.constant.quantized:
            return self.take(x, places, axis)
        picked = moves.taken(x.constant, places, axis)
        return self.const(picked) if picked else None

    def _rows_of(self, table: Packed, x: Node, indices: Node, axis: int) -> Node:
        """Only the rows that are gathered are widened."""
        assert table.widen

        def rows_of(part: Node) -> Node:
            if part.shape[axis] == x.shape[axis]:
                return self.gather(part, indices, axis)
            return self.reshape(
                part, (*part.shape[:axis], *[1] * indices.rank, *part.shape[axis + 1 :])
            )

        parts = [rows_of(self.const(part)) for part in table.parts]
        rows = self.apply(table.widen, parts, x.dtype)
        outer = rows.shape[: -table.depth_axes]
        rows = self.reshape(rows, (*outer, rows.size // math.prod(outer)))
        return self.slice(rows, {len(outer): range(x.shape[-1])})

    def take(self, x: Node, indices: Array, axis: int) -> Node:
        """A gather with known indices, which leaves a constant constant."""
        if x.constant is None:
            return self.gather(x, self.const(indices), axis)
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        picked = moves.taken(x.constant, indices.ravel(), axis)
        return self.reshape(
            self.const(picked or moves.take(x.constant, indices.ravel(), axis)), shape
        )

    def gather_along(self, x: Node, indices: Node, axis: int) -> Node:
        others = [i for i in range(x.rank) if i != axis]
        fits = indices.rank == x.rank and all(indices.shape[i] <= x.shape[i] for i in others)
        valid(fits, f"Indices of shape {list(indices.shape)} do not fit {list(x.shape)}.")
        return self.add(ops.Gather, x.dtype, indices.shape, x, indices, axis, True)

    def pad(self, x: Node, before: Sequence[int], after: Sequence[int], value: float = 0) -> Node:
        if not any([*before, *after]):
            return x
        shape = [sum(sizes) for sizes in zip(x.shape, before, after, strict=True)]
        return self.add(ops.Pad, x.dtype, shape, x, tuple(before), value)

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        others = {(part.dtype, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
        valid(len(others) == 1, f"Cannot join {_shapes(parts)} along axis {axis}.")
        filled = tuple(part for part in parts if part.shape[axis])
        if len(filled) == 1:
            return filled[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.add(ops.Concat, parts[0].dtype, shape, filled, axis)

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        order = tuple(order)
        valid(sorted(order) == list(range(x.rank)), f"{list(order)} is not an order of the axes.")
        if order == row_major(x.rank):
            return x
        shape = tuple(x.shape[axis] for axis in order)
        if x.constant:
            return self.const(x.constant.transposed(order))
        return self.add(ops.Transpose, x.dtype, shape, x, order)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        shape = tuple(shape)
        valid(math.prod(shape) == x.size, f"Cannot reshape {list(x.shape)} to {list(shape)}.")
        if shape == x.shape:
            return x
        if x.constant:
            return self.const(moves.reshaped(x.constant, shape))
        return self.add(ops.Reshape, x.dtype, shape, x)

    def slice(self, x: Node, ranges: dict[int, range]) -> Node:
        """The positions in `ranges` along some axes, and everything along the others."""
        picks = [ranges.get(axis, range(size)) for axis, size in enumerate(x.shape)]
        if picks == [range(size) for size in x.shape]:
            return x
        if x.constant and (narrow := moves.sliced(x.constant, picks)):
            return self.const(narrow)
        starts = tuple(pick.start for pick in picks)
        steps = tuple(pick.step if len(pick) > 1 else 1 for pick in picks)
        cuts = tuple(
            slice(p.start, p.stop if p.stop >= 0 else None, p.step) if p else slice(0)
            for p in picks
        )
        return self._alias(ops.Slice, x, tuple(map(len, picks)), lambda a: a[cuts], starts, steps)

    def broadcast(self, x: Node, shape: Sequence[int]) -> Node:
        shape = tuple(shape)
        if shape == x.shape:
            return x
        if not isinstance(x.constant, Diagonals):
            limits.check_tensor("The result", shape, x.dtype.itemsize)
        return self._alias(ops.Broadcast, x, shape, lambda array: np.broadcast_to(array, shape))

    def _alias(
        self,
        kind: type[ops.Alias],
        x: Node,
        shape: Shape,
        move: Callable[[Array], Array],
        *args: object,
    ) -> Node:
        if x.constant:
            return self.const(x.constant.viewed((kind.__name__, shape, args), shape, move))
        return self.add(kind, x.dtype, shape, x, *args)

    def iota(self, shape: Shape, axis: int) -> Node:
        """The positions along one axis, in a shape that broadcasts to `shape`."""
        return self.const(along(np.arange(shape[axis], dtype=np.int32), axis, len(shape)))


def neutral(kind: Reduction, dtype: DType) -> float:
    """What a reduction of no elements gives."""
    low, high = value_range(dtype)
    return {"add": 0, "mul": 1, "min": high, "max": low}[kind]


def is_known(node: Node) -> bool:
    """Whether it has the same values in every run, in every turn and on every card."""
    return node.constant is not None and not node.constant.varies


def scalar(node: Node) -> float | None:
    """The value of a constant with one element."""
    if node.constant is None or node.constant.cards:
        return None
    if node.size != 1 or node.dtype not in STORED.values():
        return None
    value = node.constant.array().reshape(())
    return float(value) if is_float(node.dtype) else value.item()


def along(vector: Array, axis: int | None, rank: int) -> Array:
    """A vector, shaped so that it broadcasts along one axis; for None, a single number."""
    return vector.reshape([-1 if i == axis else 1 for i in range(rank)])


def broadcast(nodes: Sequence[Node]) -> Shape:
    return broadcast_shapes(*(node.shape for node in nodes))


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Error(
            f"The shapes {' and '.join(map(str, map(list, shapes)))} do not broadcast."
        ) from None


def _shapes(nodes: Sequence[Node]) -> str:
    return " and ".join(f"{node.dtype}{list(node.shape)}" for node in nodes)


def _names(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_names, value))
    return value.name if isinstance(value, Node) else value
