"""A model as it was read. It never changes, whatever shapes it is later built for."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlu_bridges.graph.constants import Constant
from mlu_sim import limits
from mlu_sim.dtypes import DType, Shape
from mlu_sim.errors import Error

SEQUENCE_WRITE = "lite.SequenceWrite"  # puts a member at a position, which may be the next one
ANY_SIZE = range(1, 1 << 31)
_CHANNEL_COUNTS = (1, 3, 4)


class EmptyList(list[Any]):
    """An attribute without elements, which still knows what kind of list ONNX holds it as."""

    def __init__(self, attribute_type: Any) -> None:
        self.attribute_type = attribute_type


@dataclass(frozen=True, eq=False)
class SourceOp:
    """An operator of the user's model. An absent input or output has the name ''."""

    name: str
    type: str  # as in the file
    kind: str  # its key in the registries: `Conv`, `com.microsoft.QGemm`, `paddle.fc`
    version: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    captured: tuple[str, ...] = ()  # the outer values that its subgraphs read
    bodies: tuple[Body, ...] = ()  # an If's two branches, the true one first, or a loop's body
    free: tuple[str, ...] = ()  # what they call the captured values

    @property
    def reads(self) -> list[str]:
        return [name for name in self.inputs + self.captured if name]

    def __str__(self) -> str:
        return f"{self.type} {self.name!r}"


@dataclass(frozen=True, eq=False)
class Body:
    """A subgraph. Its inputs and outputs are those that ONNX defines for its operator."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Constant]
    operators: tuple[SourceOp, ...]  # in an order in which they can run


def all_operators(operators: Iterable[SourceOp]) -> Iterator[SourceOp]:
    """Those in bodies too, by the names of their layers."""
    for op in operators:
        yield op
        for body in op.bodies:
            yield from all_operators(inside(op, own) for own in body.operators)


def inside(outer: SourceOp, op: SourceOp) -> SourceOp:
    return replace(op, name=f"{outer.name}/{op.name}")


def named_apart(operators: Sequence[SourceOp]) -> tuple[SourceOp, ...]:
    names = distinct(op.name or next(iter(op.outputs), "") or op.type for op in operators)
    named = zip(operators, names, strict=True)
    return tuple(op if op.name == name else replace(op, name=name) for op, name in named)


@dataclass(frozen=True)
class Input:
    """`shape` has a name or None for each free size, and is None if even the rank is free."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    binding: bool = True  # whether its sizes are more than hints
    optional: bool = False  # whether the model has a default value for it
    window: int | None = None  # of a cache: a query sees only so many tokens, its own included
    sizes: tuple[range, ...] = ()  # of each axis, if its graph was traced and holds only for those

    @property
    def channels_last(self) -> bool:
        """Whether an image's sizes suggest NHWC."""
        shape = self.shape or (None,) * 4
        return shape[1] not in _CHANNEL_COUNTS and shape[3] in _CHANNEL_COUNTS

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[...]"
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


@dataclass(frozen=True, eq=False)
class Network:
    source: str  # what messages call it
    inputs: tuple[Input, ...]
    outputs: Mapping[str, str]  # the value behind each output
    constants: Mapping[str, Constant]
    operators: tuple[SourceOp, ...]
    files: Callable[[], dict[str, bytes]]  # the model in its own format, main file first
    has_weights: bool = True  # without them, its constants only stand in for an estimate
    # If its file leaves the type of its inputs and activations to the user: with that type.
    in_floats: Callable[[DType], Network] | None = None
    # Files from which the same network loads without its weights, if its format has such.
    outline: Callable[[], dict[str, bytes]] | None = None
    with_weights: Callable[[], Network] | None = None  # if they have yet to be fetched
    # Of a decoder: once a text outgrows so many tokens, its cache has to be computed afresh.
    restarts_after: int | None = None
    example_shapes: Mapping[str, Shape] | None = None  # those that it was traced with


def checked(network: Network) -> Network:
    """With the operators that the outputs need, in an order in which they can run, named apart."""
    if len(network.operators) > limits.NODES:
        raise Error(f"{network.source} has over {limits.NODES:,} operators, which is the limit.")
    if not network.outputs:
        raise Error(f"{network.source} has no outputs.")
    given = {spec.name for spec in network.inputs} | network.constants.keys()
    words = (
        w
        for op in network.operators
        for w in (op.name, op.type, *op.reads, *op.outputs, *op.attributes)
    )
    if not all(isinstance(word, str) for word in (*words, *given, *network.outputs)):
        raise Error(f"{network.source} is damaged: a name in it is not UTF-8 text.")
    producers: dict[str, int] = {}
    for position, op in enumerate(network.operators):
        for name in filter(None, op.outputs):
            if name in producers or name in given:
                raise Error(f"In {network.source}, the value {name!r} is written twice.")
            producers[name] = position
    needed = set()
    pending = list(network.outputs.values())
    while pending:
        name = pending.pop()
        if name not in producers and name not in given:
            raise Error(f"In {network.source}, nothing computes the value {name!r}.")
        if name in producers and producers[name] not in needed:
            needed.add(producers[name])
            pending += network.operators[producers[name]].reads
    ordered = _in_order(network, sorted(needed), producers)
    used = {name for op in ordered for name in op.reads} | set(network.outputs.values())
    return replace(
        network,
        constants={name: value for name, value in network.constants.items() if name in used},
        operators=named_apart(ordered),
    )


def _in_order(network: Network, needed: Sequence[int], producers: dict[str, int]) -> list[SourceOp]:
    """The file's own order, as far as the data allows."""
    missing = {}
    consumers = defaultdict(list)
    for position in needed:
        sources = {producers[n] for n in network.operators[position].reads if n in producers}
        missing[position] = len(sources)
        for source in sources:
            consumers[source].append(position)
    ready = [position for position in needed if not missing[position]]
    ordered = []
    while ready:
        position = heapq.heappop(ready)
        ordered.append(network.operators[position])
        for consumer in consumers[position]:
            missing[consumer] -= 1
            if not missing[consumer]:
                heapq.heappush(ready, consumer)
    if stuck := [network.operators[position] for position in needed if missing[position]]:
        raise Error(f"{network.source} has a cycle, at or before its {stuck[0].type} operator.")
    return ordered


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with `#2`, `#3` and so on after the repeats."""
    wanted = list(names)
    taken = set(wanted)
    repeats = dict[str, int]()
    result = []
    for name in wanted:
        unique = name
        if name in repeats:
            while unique in taken:
                repeats[name] += 1
                unique = f"{name}#{repeats[name]}"
        repeats.setdefault(name, 1)
        taken.add(unique)
        result.append(unique)
    return result


def in_use(inputs: Sequence[Input], given: Container[str] = ()) -> list[Input]:
    """Those that have no default, and those whose default is replaced."""
    return [spec for spec in inputs if not spec.optional or spec.name in given]
