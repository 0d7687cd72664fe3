"""Fuses maps into their neighbours, so that their values never leave the core.

A rule looks at a producer and one consumer, and returns the operator that replaces the consumer,
or None. Fusion never changes a value: the rounding to the producer's type stays as a step.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mlu_bridges.graph import Accumulating, Graph, Map, Operator, Reduce, converts
from mlu_sim.conversion import Conversion, as_formula
from mlu_sim.dtypes import DType
from mlu_sim.formula import Formula, Term
from mlu_sim.isa.notation import Name

_MOST_INPUTS = 6
_MOST_STEPS = 64
_MOST_REPEATED_STEPS = 6


@dataclass(frozen=True)
class Edge:
    graph: Graph
    producer: Operator
    consumer: Operator
    only_use: bool

    @property
    def same_domain(self) -> bool:
        """Whether the consumer reads each of the producer's elements once."""
        nodes = self.graph.nodes
        return nodes[self.producer.out].shape == nodes[self.consumer.out].shape


def map_into_map(edge: Edge) -> Operator | None:
    producer, consumer = edge.producer, edge.consumer
    if not (isinstance(producer, Map) and isinstance(consumer, Map) and edge.same_domain):
        return None
    if not (edge.only_use or _widens(edge.graph, producer)):
        return None
    inner, outer = (formula_of(edge.graph, op) for op in (producer, consumer))
    inputs, formula = _compose(edge, inner, producer.inputs, outer, consumer.inputs)
    return _if_small(replace(consumer, inputs=inputs, function=formula), formula)


def map_into_reduce(edge: Edge) -> Operator | None:
    producer, consumer = edge.producer, edge.consumer
    if not (isinstance(producer, Map) and isinstance(consumer, Reduce)):
        return None
    if consumer.inputs != (producer.out,) or not (edge.only_use or _widens(edge.graph, producer)):
        return None
    inner = formula_of(edge.graph, producer)
    inputs, formula = _compose(edge, inner, producer.inputs, consumer.formula, consumer.inputs)
    return _if_small(replace(consumer, inputs=inputs, formula=formula), formula)


def map_into_epilogue(edge: Edge) -> Operator | None:
    """Bias, scale, activation, residual add and requantization all arrive here."""
    producer, consumer = edge.producer, edge.consumer
    if not (isinstance(producer, Accumulating) and isinstance(consumer, Map)):
        return None
    if not (edge.only_use and edge.same_domain):
        return None
    outer = formula_of(edge.graph, consumer)
    sums = (producer.out, *producer.extras)
    inputs, formula = _compose(edge, producer.epilogue, sums, outer, consumer.inputs)
    fused = replace(producer, out=consumer.out, epilogue=formula, extras=inputs[1:])
    return _if_small(fused, formula)


RULES: tuple[Callable[[Edge], Operator | None], ...] = (
    map_into_map,
    map_into_reduce,
    map_into_epilogue,
)


def fuse(graph: Graph) -> Graph:
    # An operator is known by its result, which it keeps while others are fused into it.
    users = graph.users()
    turn = {operator.out: i for i, operator in enumerate(graph.operators)}
    done: dict[Name, Operator] = {}

    def edge_between(name: Name, consumer: Operator) -> Edge:
        # What no turn of a block changes has a use in each.
        is_as_often = graph.in_blocks.get(name) == graph.in_blocks.get(consumer.out)
        return Edge(graph, done[name], consumer, is_as_often and users[name] == {consumer.out})

    def fuse_once(consumer: Operator) -> Operator | None:
        producers = sorted(done.keys() & consumer.reads, key=turn.__getitem__, reverse=True)
        edges = [edge_between(name, consumer) for name in producers]
        for rule, edge in itertools.product(RULES, edges):
            if fused := rule(edge):
                name = edge.producer.out
                users[name].discard(consumer.out)
                for source in edge.producer.reads:
                    users[source].add(consumer.out)
                    if not users[name]:
                        users[source].discard(name)
                return _attributed(fused, edge)
        return None

    for operator in graph.operators:
        if (
            isinstance(operator, Map)
            and _widens(graph, operator)
            and _sinks(graph, operator, users, turn)
        ):
            done[operator.out] = operator
            continue
        while fused := fuse_once(operator):
            operator = fused
        done[operator.out] = operator
    return graph.with_operators(done.values())


def formula_of(graph: Graph, operator: Map) -> Formula:
    source, target = graph.nodes[operator.inputs[0]], graph.nodes[operator.out]
    return as_formula(operator.function, source.dtype, target.dtype)


def _widens(graph: Graph, operator: Map) -> bool:
    """Such a conversion, even with a scale for each channel, is cheaper to repeat than to store."""
    source, *others = (graph.nodes[name] for name in operator.inputs)
    target = graph.nodes[operator.out]
    if target.dtype.itemsize <= source.dtype.itemsize:
        return False
    if isinstance(operator.function, Conversion):
        return True
    is_short = len(formula_of(graph, operator).steps) <= _MOST_REPEATED_STEPS
    scales = bool(others) and all(other.constant for other in others)
    return scales and is_short and source.shape == target.shape


def _sinks(
    graph: Graph, operator: Map, users: dict[Name, set[Name | None]], turn: dict[Name, int]
) -> bool:
    """Whether all its consumers can take the operator in."""
    consumers = [graph.operators[turn[name]] if name else None for name in users[operator.out]]
    return all(isinstance(consumer, Map | Reduce) for consumer in consumers)


def _compose(
    edge: Edge,
    inner: Formula,
    inner_inputs: Sequence[Name],
    outer: Formula,
    outer_inputs: Sequence[Name],
) -> tuple[tuple[Name, ...], Formula]:
    """`outer`, with `inner` in the place of the producer's result."""
    between = edge.graph.nodes[edge.producer.out]
    others = [name for name in outer_inputs if name != between.name]
    inputs = tuple(dict.fromkeys([*inner_inputs, *others]))
    types = [_read_as(edge, name) for name in inner_inputs]
    exact = inner.steps[-1].dtype is not None and inner.steps[-1].dtype == between.dtype
    exact |= inner.result_register(types) == between.dtype

    def composed(*terms: Term) -> Term:
        known = dict(zip(inputs, terms, strict=True))
        value = inner(*(known[name] for name in inner_inputs))
        known[between.name] = value if exact else value.cast(between.dtype)
        return outer(*(known[name] for name in outer_inputs))

    return inputs, Formula.of(composed, len(inputs))


def _read_as(edge: Edge, name: Name) -> DType:
    """The type of an input of the producer's formula. Its own name stands for its sums."""
    return (
        edge.graph.sum_type(edge.producer)
        if name == edge.producer.out
        else edge.graph.nodes[name].dtype
    )


def _if_small(operator: Operator, formula: Formula) -> Operator | None:
    return operator if formula.arity <= _MOST_INPUTS and len(formula.steps) <= _MOST_STEPS else None


def _attributed(fused: Operator, edge: Edge) -> Operator:
    """Report the fused operator under its main part, with each type once."""
    only_stores = converts(edge.consumer) and not converts(edge.producer)
    main = (
        edge.producer if isinstance(edge.producer, Accumulating) or only_stores else edge.consumer
    )
    return replace(
        fused, layer=main.layer, ops=tuple(dict.fromkeys(edge.producer.ops + edge.consumer.ops))
    )
