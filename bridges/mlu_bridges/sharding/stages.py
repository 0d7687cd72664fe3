"""Pipeline parallelism: graphs that run one after another, each stage on cards of its own."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from mlu_bridges import graph as ops
from mlu_bridges.graph import Graph, Operator, extract, live
from mlu_bridges.graph.hoisting import hoist_invariants
from mlu_bridges.sharding.blocks import block_of, name_from, with_blocks_cut
from mlu_bridges.sharding.cuts import Cut, best_cuts, most_stages, pinned, possible_cuts
from mlu_bridges.sharding.parallelism import Parallelism
from mlu_sim.isa.notation import Name


class Stage(NamedTuple):
    number: int
    graph: Graph


def in_stages(graphs: Sequence[Graph], parallelism: Parallelism) -> list[list[Stage]]:
    """The parts of each graph. There are fewer stages than asked if there are too few layers."""
    if parallelism.stages == 1:
        return [[Stage(0, graph)] for graph in graphs]
    graphs = list(map(hoist_invariants, graphs))
    possible, total = possible_cuts(graphs)
    count = min(parallelism.stages, most_stages(possible))
    cuts = best_cuts(possible, total, count) if count > 1 else []
    found = []
    for number, graph in enumerate(graphs):
        inside = [cut for cut in cuts if cut.graph == number and (cut.position or cut.turn)]
        first = sum(cut.graph <= number for cut in cuts) - len(inside)
        found.append(list(_stages_of(graph, inside, first, parallelism.tensor)))
    return found


def _stages_of(graph: Graph, cuts: Sequence[Cut], first: int, cards: int) -> Iterator[Stage]:
    if not cuts:
        yield Stage(first, graph)
        return
    graph, edges = _with_edges(graph, cuts)
    own = pinned(graph)
    stages = {
        op.out: stage
        for stage, (start, stop) in enumerate(itertools.pairwise(edges), first)
        for op in graph.operators[start:stop]
        if op.out in own
    }
    last_stages = {
        name: stages[op.out] for op in graph.operators if op.out in own for name in op.reads
    }
    makers = {op.out: op for op in graph.operators}
    received: dict[str, Name] = {}
    for stage in range(first, first + len(edges) - 1):
        nodes = {
            **graph.nodes,
            **{n: replace(graph.nodes[n], remote=True) for n in received.values()},
        }
        operators = [op for op in graph.operators if stages.get(op.out, stage) == stage]
        outputs = {label: n for label, n in graph.outputs.items() if stages.get(n, first) == stage}
        passed = [name for name in stages if stages[name] <= stage < last_stages.get(name, stage)]
        sent = {
            f"{makers[name].layer}/to stage {stage + 1}/{n}": name for n, name in enumerate(passed)
        }
        for label, name in sent.items():
            outputs[label] = out = Name(f"{name}_sent")
            nodes[out] = replace(graph.nodes[name], name=out)
            layer = makers[name].layer
            operators.append(ops.Send(out, name, (stage + 1) * cards, layer=layer, ops=("Send",)))
        yield Stage(stage, _part(replace(graph, nodes=nodes), operators, received, outputs))
        received = sent


def _with_edges(graph: Graph, cuts: Sequence[Cut]) -> tuple[Graph, list[int]]:
    """With its blocks cut, and the position of each stage's first operator, and of the end."""
    turns: defaultdict[int, list[int]] = defaultdict(list)
    firsts = []
    for cut in cuts:
        op = graph.operators[cut.position]
        block = block_of(op, graph)
        if block is not None and cut.turn:
            turns[block].append(cut.turn)
        firsts.append(op.out if block is None else name_from(op.out, cut.turn))
    graph = with_blocks_cut(graph, turns)
    positions = {op.out: position for position, op in enumerate(graph.operators)}
    return graph, [0, *(positions[name] for name in firsts), len(graph.operators)]


def _part(
    whole: Graph, operators: Sequence[Operator], received: dict[str, Name], outputs: dict[str, Name]
) -> Graph:
    """With only the inputs and the parameters that it needs."""
    operators = live(operators, outputs.values())
    read = {name for op in operators for name in op.reads}
    inputs = {label: name for label, name in whole.inputs.items() if name in read} | received
    named = {name for op in operators for name in op.variables}
    parameters = tuple(own for own in whole.parameters if own.name in named)
    graph = extract(whole.nodes, operators, inputs, outputs)
    return replace(graph, blocks=whole.blocks, parameters=parameters)
