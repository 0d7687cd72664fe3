"""Walks, partitions and builds: from operators and what is known of their inputs to a plan."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from lite_mlu.expansions.emitter import Value
from lite_mlu.network import Network, SourceOp, distinct
from lite_mlu.network.blocks import Block
from lite_mlu.network.ir import inside
from lite_mlu.planning.blocks import check_whole, described
from lite_mlu.planning.bounded.growth import shown
from lite_mlu.planning.bounded.results import checked_paddings
from lite_mlu.planning.build import Build
from lite_mlu.planning.known import Known
from lite_mlu.planning.partition import Key, Subgraph, key_of, partition
from lite_mlu.planning.plan import ChipStep, HostStep, LoopStep, Outcome, Plan, Remainder, Slot
from lite_mlu.planning.precision.rounding import Recipe, Site
from lite_mlu.planning.precision.storage import narrow_results
from lite_mlu.planning.walk.placer import HostCall
from lite_mlu.planning.walk.walker import Strategy, Walk
from mlu_bridges import graph as ops
from mlu_bridges.builder import Builder
from mlu_bridges.graph import Graph, live
from mlu_bridges.graph.constants import Constant
from mlu_bridges.graph.stacks import NotRepeatable
from mlu_bridges.passes import simplify
from mlu_bridges.sharding.stages import in_stages
from mlu_sim.dtypes import STORED
from mlu_sim.formula import IDENTITY


class Maker(Protocol):
    def build(self, graph: Graph) -> Build: ...

    def run_for(self, body: Network) -> Callable[[Mapping[str, Any]], Outcome]:
        """What runs the body of a loop."""


def make_plan(
    source: Network | Remainder,
    known: Mapping[str, Known],
    outputs: Mapping[str, str],
    strategy: Strategy,
    maker: Maker,
    blocks: Sequence[Block] = (),
) -> Plan:
    """The `blocks` are kept if their turns can share a body, and otherwise written out."""
    if strategy.recipe.storage and strategy.recipe.stored is None:
        stored = stored_results(source, known, outputs, strategy)
        strategy = replace(strategy, recipe=replace(strategy.recipe, stored=stored))
    blocks = [
        block
        for block in blocks
        if not any(strategy.held_back(op) for turn in block.turns for op in turn)
    ]
    if blocks:
        with contextlib.suppress(NotRepeatable):
            return _plan(source, known, outputs, strategy, maker, blocks)
    return _plan(source, known, outputs, strategy, maker, ())


def _plan(
    source: Network | Remainder,
    known: Mapping[str, Known],
    outputs: Mapping[str, str],
    strategy: Strategy,
    maker: Maker,
    blocks: Sequence[Block],
) -> Plan:
    least = strategy.min_subgraph_size
    too_small = set[str]()

    def held_back(op: SourceOp) -> str | None:
        small = f"Its subgraph would have fewer than {least} operators."
        return small if op.name in too_small else strategy.held_back(op)

    while True:
        given = {**source.constants, **known}
        walk = Walk(
            source.operators,
            given,
            replace(strategy, held_back=held_back),
            blocks,
            [*known, *outputs.values()],
        )
        if walk.growths:
            shown(not (walk.decisive or walk.blocker))
        if walk.decisive:
            return _again_with(walk, source, known)
        results = _results(walk, outputs)
        watched = _watched(walk) if strategy.taps_watched else {}
        wanted = [*results.values(), *itertools.chain(*watched.values())]
        padded = checked_paddings(walk, outputs)
        whole = simplify(_whole_graph(walk, wanted))
        nodes = {**walk.builder.nodes, **whole.nodes}
        parts = partition(nodes, whole.operators, walk.host_calls, wanted)
        subgraphs = (part.layers for part in parts if isinstance(part, Subgraph))
        small = {layer for layers in subgraphs if len(layers) < least for layer in layers}
        if small <= too_small:
            break
        too_small |= small
    check_whole(whole, parts, walk.turns)
    named = [*walk.fed.items(), *((n, walk.values[n]) for n in known if n not in walk.fed)]
    named += [(label, results[name]) for label, name in outputs.items() if name in results]
    labels = _labels([*named, *results.items(), *walk.values.items()], parts)

    kept = tuple(described(turn, labels, outputs) for turn in walk.turns)
    parameters = tuple(walk.growths.bounds.parameters if walk.growths else ())
    whole = replace(whole, nodes=nodes, blocks=kept, parameters=parameters)

    def slot(value: Value) -> Slot:
        return value.constant or labels[key_of(value)]

    def host_step(part: HostCall) -> HostStep | LoopStep:
        written = [labels[key_of(value)] for value in part.outputs]
        read = list(map(slot, part.inputs))
        call = HostStep(part.source, part.reason, part.macs, part.node, read, written)
        return LoopStep(call, maker.run_for(_body_of(call))) if part.only_counts else call

    slots = {name: slot(value) for name, value in results.items()}
    by_turn = {name for turn in walk.turns for names in turn.outputs for name in names}
    slots |= {name: label for label, name in outputs.items() if name in by_turn}
    taps = {site: list(map(slot, values)) for site, values in watched.items()}
    graphs = [part.graph(whole, labels) for part in parts if isinstance(part, Subgraph)]
    stages = iter(in_stages(graphs, strategy.parallelism))
    steps: list[HostStep | ChipStep | LoopStep] = []
    for part in parts:
        if isinstance(part, Subgraph):
            steps += (
                ChipStep(maker.build(graph), _layers(graph), stage) for stage, graph in next(stages)
            )
        else:
            steps.append(host_step(part))
    plan = Plan(steps, slots, _remainder(walk), walk.users_converters, walk.filters, taps, padded)
    return replace(plan, notes=tuple(dict.fromkeys(walk.notes)), subgraphs=graphs)


def _layers(graph: Graph) -> list[str]:
    by_turn = {layer: own for block in graph.blocks for layer, own in block.layer_names.items()}
    layers = dict.fromkeys(op.layer for op in graph.operators)
    return [name for layer in layers for name in by_turn.get(layer, [layer])]


def stored_results(
    source: Network | Remainder,
    known: Mapping[str, Known],
    outputs: Mapping[str, str],
    strategy: Strategy,
) -> dict[str, int | None]:
    """Those that can stay narrow, from a walk in which only the products are rounded."""
    trial = replace(strategy, recipe=Recipe(guesses=True), taps=frozenset(), taps_watched=False)
    trial = replace(trial, step=None)
    walk = Walk(source.operators, {**source.constants, **known}, trial)
    whole = _whole_graph(walk, _results(walk, outputs).values())
    return narrow_results(whole, walk.layers, strategy.precision)


def _again_with(walk: Walk, source: Network | Remainder, known: Mapping[str, Known]) -> Plan:
    """No steps: all is left to a plan for the values of the walk's decisive inputs."""
    blocker = walk.blocker
    assert blocker
    given = {name: name for name, what in known.items() if not isinstance(what, Constant)}
    fixed = {name: what for name, what in known.items() if isinstance(what, Constant)}
    constants = {**source.constants, **fixed}
    return Plan(
        (), given, Remainder(source.operators, blocker, constants, frozenset(walk.decisive)), {}
    )


def _body_of(loop: HostStep) -> Network:
    """The constants that it captures are its own, so they are bound once."""
    op = loop.source
    (body,) = op.bodies
    slots = dict(zip(op.reads, loop.inputs, strict=True))
    outer = zip(op.free, (slots[name] for name in op.captured), strict=True)
    constants = {name: slot for name, slot in outer if isinstance(slot, Constant)}
    outputs = {name: name for name in body.outputs}
    operators = tuple(inside(op, own) for own in body.operators)
    return Network(str(op), (), outputs, {**constants, **body.constants}, operators, files=dict)


def _whole_graph(walk: Walk, results: Iterable[Value]) -> Graph:
    """All that was converted, with what the host reads among its outputs."""
    nodes, operators = walk.builder.nodes, walk.builder.operators
    given = (name for name, node in nodes.items() if not (node.constant or name in operators))
    read = [*results, *(value for call in walk.host_calls for value in call.inputs)]
    needed = (value.node.name for value in read if value.node and value.node.name in operators)
    blocks = tuple(ops.Block(len(turn.block.turns)) for turn in walk.turns)
    graph = Graph(nodes, {name: name for name in given}, {n: n for n in needed}, (), blocks)
    return graph.with_operators(operators.values())


def _results(walk: Walk, outputs: Mapping[str, str]) -> dict[str, Value]:
    """The outputs and taps that this plan reaches, and what the remainder reads."""
    strategy, values = walk.strategy, walk.values
    results = {
        name: values[name] for name in (*outputs.values(), *sorted(strategy.taps)) if name in values
    }
    for names in (names for turn in walk.turns for names in turn.outputs):
        results.pop(names[-1], None)  # the first turn's stands for all
    if not (walk.deferred or walk.host_calls or strategy.taps):
        _give_each_its_own_buffer(walk.builder, results)
    read = (name for op in walk.deferred for name in op.reads if name in values)
    return results | {name: values[name] for name in read if not values[name].constant}


def _watched(walk: Walk) -> dict[Site, list[Value]]:
    computed = {site: [v for v in own if not v.constant] for site, own in walk.watched.items()}
    return {site: values for site, values in computed.items() if values}


def _give_each_its_own_buffer(builder: Builder, results: dict[str, Value]) -> None:
    """Copy results that are inputs, constants or repeats, so that one program gives them all."""
    names = [value.node.name for value in results.values() if value.node]
    computed = {operator.out for operator in live(list(builder.operators.values()), names)}
    for name, value in results.items() if computed else ():
        node = value.node
        if node and node.name not in computed and node.size and node.dtype in STORED.values():
            builder.layer = name
            builder.layer_type = "Identity"
            results[name] = Value(builder.apply(IDENTITY, [node], node.dtype))
        computed -= {node.name} if node else set()


def _labels(
    named: Sequence[tuple[str, Value]], parts: Sequence[Subgraph | HostCall]
) -> dict[Key, str]:
    """What a run calls each value: the first name that it has, or one after its layer."""
    names: dict[Key, str] = {}
    for name, value in named:
        names.setdefault(key_of(value), name)
    for part in parts:
        keys = part.outputs if isinstance(part, Subgraph) else map(key_of, part.outputs)
        layer = part.layers[-1] if isinstance(part, Subgraph) else part.source.name
        names |= {key: f"{layer}/value" for key in keys if key not in names}
    return dict(zip(names, distinct(names.values()), strict=True))


def _remainder(walk: Walk) -> Remainder | None:
    if walk.blocker is None:
        return None
    read = {name for op in walk.deferred for name in op.reads}
    constants = {
        n: value.constant for n, value in walk.values.items() if value.constant and n in read
    }
    return Remainder(walk.deferred, walk.blocker, constants, frozenset(walk.needed_as_constants))
