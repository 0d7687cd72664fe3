"""Makes plans for one network on one chip, and remembers the latest."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from lite_mlu.expansions.emitter import Expansion, Value
from lite_mlu.network import Network, SourceOp, distinct
from lite_mlu.planning.build import Build
from lite_mlu.planning.partition import Key, Subgraph, key_of, partition
from lite_mlu.planning.plan import ChipStep, HostStep, Plan, Remainder, Slot
from lite_mlu.planning.specializer import HostCall, Specializer
from mlu_bridges import graph as ops
from mlu_bridges.builder import Builder
from mlu_bridges.constants import Constant
from mlu_bridges.precision import Precision
from mlu_sim.chip import Chip
from mlu_sim.dtypes import STORED, DType, Shape
from mlu_sim.formula import IDENTITY

# What planning knows of a value: all of it, its type and shape, or that it is no tensor.
Known: TypeAlias = Constant | tuple[DType, Shape] | None
CACHED_SHAPES = 32
_WATCHED = "\0watched "
_HOST_BYTES = 1 << 30  # kept ready for shapes other than the present one


def watched_values(results: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    """The watched values among a run's results, by layer and role."""
    parts = ((name.partition(_WATCHED), value) for name, value in results.items())
    return {(layer, role): value for (layer, mark, role), value in parts if mark}


@dataclass(frozen=True)
class Strategy:
    """Where operators may run, and which values a run gives besides the network's outputs."""

    chip: Chip
    precision: Precision = field(default_factory=Precision)
    held_back: Callable[[SourceOp], str | None] = lambda op: None
    min_subgraph_size: int = 1
    overrides: Mapping[str, Expansion] = field(default_factory=dict)
    taps: frozenset[str] = frozenset()
    taps_watched: bool = False


class Planner:
    def __init__(self, network: Network, strategy: Strategy) -> None:
        self.network, self.strategy = network, strategy
        self.builds = 0
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._builds: weakref.WeakValueDictionary[ops.Graph, Build] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        self._capacity = CACHED_SHAPES

    def first_plan(self, inputs: Mapping[str, Known]) -> Plan:
        return self._cached(None, inputs)

    def run(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], list[Plan]]:
        """The results by the network's names for them, and the plans that gave them."""
        plans: list[Plan] = []
        values, remainder = dict(feeds), None
        while not plans or remainder:
            fixed = remainder.needed_as_constants if remainder else ()
            known = {name: _known(value, name in fixed) for name, value in values.items()}
            plans.append(self._cached(remainder, known))
            values, remainder = plans[-1].run(values), plans[-1].remainder
            self._capacity = max(self._capacity, CACHED_SHAPES * len(plans))
        self._trim_host_memory(plans)
        return values, plans

    def _cached(self, remainder: Remainder | None, known: Mapping[str, Known]) -> Plan:
        key = remainder, tuple(known.items())
        with self._lock:
            if key not in self._plans:
                self._plans[key] = self._plan(remainder, known)
            self._plans.move_to_end(key)
            while len(self._plans) > self._capacity:
                self._plans.popitem(last=False)
            return self._plans[key]

    def _trim_host_memory(self, in_use: Sequence[Plan]) -> None:
        with self._lock:
            builds = dict.fromkeys(
                b for plan in reversed(self._plans.values()) for b in plan.builds
            )
        held, needed = 0, {build for plan in in_use for build in plan.builds}
        for build in builds:
            held += 0 if build in needed else build.host_bytes
            if held > _HOST_BYTES and build not in needed:
                build.release()

    def _plan(self, remainder: Remainder | None, known: Mapping[str, Known]) -> Plan:
        too_small: set[str] = set()
        least = self.strategy.min_subgraph_size
        while True:
            walk = self._walk(remainder, known, too_small)
            results = self._results(walk)
            parts = partition(
                walk.builder.nodes, walk.builder.operators, walk.host_calls, results.values()
            )
            small = [p.layers for p in parts if isinstance(p, Subgraph) and len(p.layers) < least]
            if too_small.issuperset(layer for layers in small for layer in layers):
                return self._assemble(walk, known, results, parts)
            too_small.update(layer for layers in small for layer in layers)

    def _walk(
        self, remainder: Remainder | None, known: Mapping[str, Known], too_small: set[str]
    ) -> Specializer:
        strategy, source = self.strategy, remainder or self.network
        small = f"Its subgraph would have fewer than {strategy.min_subgraph_size} operators."

        def held_back(op: SourceOp) -> str | None:
            return small if op.name in too_small else strategy.held_back(op)

        builder = Builder(strategy.chip, strategy.precision)
        walk = Specializer(builder, held_back, strategy.overrides, strategy.taps_watched)
        for name, what in {**source.constants, **known}.items():
            node = (
                builder.const(what)
                if isinstance(what, Constant)
                else what and builder.tensor(*what)
            )
            walk.values[name] = Value(node)
        for op in source.operators:
            walk.visit(op)
        return walk

    def _results(self, walk: Specializer) -> dict[str, Value]:
        """The outputs and taps that this plan reaches, and what the remainder reads."""
        wanted = [*self.network.outputs.values(), *sorted(self.strategy.taps)]
        if self.strategy.taps_watched:
            walk.values |= {
                _WATCHED.join(key): v for key, v in walk.watched.items() if not v.constant
            }
            wanted += [name for name in walk.values if _WATCHED in name]
        results = {name: walk.values[name] for name in wanted if name in walk.values}
        if not (walk.deferred or walk.host_calls or self.strategy.taps):
            _give_each_its_own_buffer(walk.builder, results)
        for name in (name for op in walk.deferred for name in op.reads):
            if name in walk.values and not walk.values[name].constant:
                results[name] = walk.values[name]
        return results

    def _assemble(
        self,
        walk: Specializer,
        known: Mapping[str, Known],
        results: Mapping[str, Value],
        parts: Sequence[Subgraph | HostCall],
    ) -> Plan:
        names: dict[Key, str] = {}
        given = [(name, walk.values[name]) for name in known]
        for name, value in (*given, *results.items(), *walk.values.items()):
            names.setdefault(key_of(value), name)
        for part in parts:
            keys = part.outputs if isinstance(part, Subgraph) else map(key_of, part.outputs)
            layer = part.layers[-1] if isinstance(part, Subgraph) else part.source.name
            names |= {key: f"{layer}/value" for key in keys if key not in names}
        labels = dict(zip(names, distinct(names.values()), strict=True))

        def slot(value: Value) -> Slot:
            return value.constant or labels[key_of(value)]

        steps: list[HostStep | ChipStep] = []
        for part in parts:
            if isinstance(part, Subgraph):
                steps.append(
                    ChipStep(self._build(part.graph(walk.builder.nodes, labels)), part.layers)
                )
            else:
                inputs, outputs = (
                    list(map(slot, part.inputs)),
                    [labels[key_of(v)] for v in part.outputs],
                )
                steps.append(
                    HostStep(part.source, part.reason, part.macs, part.node, inputs, outputs)
                )
        remainder = None
        if walk.blocker:
            read = {name for op in walk.deferred for name in op.reads}
            constants = {n: v.constant for n, v in walk.values.items() if v.constant and n in read}
            remainder = Remainder(
                walk.deferred, walk.blocker, constants, frozenset(walk.needed_as_constants)
            )
        return Plan(steps, {name: slot(value) for name, value in results.items()}, remainder)

    def _build(self, graph: ops.Graph) -> Build:
        build = self._builds.get(graph)
        if build is None:
            build = self._builds[graph] = Build(graph, self.strategy.chip)
            self.builds += 1
        return build


def _known(value: Any, as_constant: bool) -> Known:
    if not isinstance(value, np.ndarray):
        return None
    return Constant.of(value.copy()) if as_constant else (value.dtype, value.shape)


def _give_each_its_own_buffer(builder: Builder, results: dict[str, Value]) -> None:
    """Copy results that are inputs, constants or repeats, so that one program gives them all."""
    computed = {operator.out for operator in builder.operators}
    if not any(value.node and value.node.name in computed for value in results.values()):
        return
    for name, value in results.items():
        node = value.tensor
        if node.name not in computed and node.size and node.dtype in STORED.values():
            builder.layer, builder.layer_type = name, "Identity"
            results[name] = Value(builder.apply(IDENTITY, [node], node.dtype))
        computed.discard(node.name)
