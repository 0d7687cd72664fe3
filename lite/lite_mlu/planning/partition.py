"""Cuts the converted operators into subgraphs, as few as the host's operators allow."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from lite_mlu.expansions.emitter import Value
from lite_mlu.planning.walk.placer import HostCall
from mlu_bridges.graph import Carry, Graph, Node, Operator, extract
from mlu_sim.isa.notation import Name

# What identifies a value: its node's name, or the value itself if it has no node.
Key: TypeAlias = Hashable


def key_of(value: Value) -> Key:
    return value.node.name if value.node else value


@dataclass(frozen=True)
class Subgraph:
    operators: Sequence[Operator]
    inputs: Sequence[Name]
    outputs: Sequence[Name]

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(operator.layer for operator in self.operators))

    def graph(self, whole: Graph, labels: Mapping[Key, str]) -> Graph:
        """With those of the whole's blocks and parameters that it needs."""
        inputs, outputs = (
            {labels[name]: name for name in side} for side in (self.inputs, self.outputs)
        )
        graph = extract(whole.nodes, self.operators, inputs, outputs)
        if any(isinstance(operator, Carry) for operator in self.operators):
            graph = replace(graph, blocks=whole.blocks)
        named = {name for op in self.operators if whole.parameters for name in op.variables}
        return replace(graph, parameters=tuple(p for p in whole.parameters if p.name in named))


def _reads(item: Operator | HostCall) -> Sequence[Key]:
    return item.reads if isinstance(item, Operator) else list(map(key_of, item.inputs))


def _writes(item: Operator | HostCall) -> Sequence[Key]:
    return [item.out] if isinstance(item, Operator) else list(map(key_of, item.outputs))


def partition(
    nodes: Mapping[Name, Node],
    operators: Sequence[Operator],
    calls: Sequence[HostCall],
    results: Iterable[Value],
) -> list[Subgraph | HostCall]:
    """Work alternates in stages, even ones on the host and odd ones on the chip.

    Each operator joins the earliest stage of its side that its inputs allow, so no subgraph can
    depend on itself through the host.
    """
    wanted = list(map(key_of, results))
    stages: dict[int, list[Operator | HostCall]] = defaultdict(list)
    born: dict[Key, int] = {}
    last_read: dict[Key, float] = dict.fromkeys(wanted, float("inf"))
    for item in _needed(operators, calls, wanted):
        stage = max((born.get(key, 0) for key in _reads(item)), default=0)
        stage += stage % 2 != isinstance(item, Operator)
        stages[stage].append(item)
        born.update(dict.fromkeys(_writes(item), stage))
        last_read.update({key: max(last_read.get(key, 0), stage) for key in _reads(item)})
    steps: list[Subgraph | HostCall] = []
    rank = {key: i for i, key in enumerate(wanted)}
    for stage, items in sorted(stages.items()):
        steps += [item for item in items if isinstance(item, HostCall)]
        if own := [item for item in items if isinstance(item, Operator)]:
            read = dict.fromkeys(name for operator in own for name in operator.reads)
            inputs = [n for n in read if born.get(n) != stage and nodes[n].constant is None]
            outputs = [operator.out for operator in own if last_read[operator.out] > stage]
            steps.append(
                Subgraph(own, inputs, sorted(outputs, key=lambda n: rank.get(n, len(rank))))
            )
    return steps


def _needed(
    operators: Sequence[Operator], calls: Sequence[HostCall], results: Iterable[Key]
) -> list[Operator | HostCall]:
    """In an order in which they can run, without what no result depends on."""
    wanted = set(results)
    kept = []
    for item in reversed(_merged(operators, calls)):
        if not wanted.isdisjoint(_writes(item)):
            wanted.update(_reads(item))
            kept.append(item)
    return kept[::-1]


def _merged(operators: Sequence[Operator], calls: Sequence[HostCall]) -> list[Operator | HostCall]:
    """Each list keeps its order, and a call comes just before the first operator that needs it."""
    turns = {key: turn for turn, call in enumerate(calls, 1) for key in _writes(call)}
    merged: list[Operator | HostCall] = []
    taken = 0
    for operator in operators:
        needed = max([taken, *(turns.get(name, 0) for name in operator.reads)])
        merged += [*calls[taken:needed], operator]
        taken = needed
    return [*merged, *calls[taken:]]
