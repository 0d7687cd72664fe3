"""The steps that run a network, or as much of it as has known shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lite_mlu.host.macs import Macs
from lite_mlu.host.node import HostNode
from lite_mlu.host.runner import ONNXRUNTIME_DOMAINS, run_node
from lite_mlu.network import SourceOp
from lite_mlu.planning.bounded.growth import Padded
from lite_mlu.planning.build import Build
from lite_mlu.planning.precision.filters import Filter
from lite_mlu.planning.precision.rounding import Site
from mlu_bridges.graph import Graph
from mlu_bridges.graph.constants import Constant
from mlu_sim import limits
from mlu_sim.dtypes import INT64
from mlu_sim.errors import Error
from mlu_sim.execution import Ran, Readings

# A constant, or the label under which a run keeps a value.
Slot: TypeAlias = Constant | str


class Outcome(NamedTuple):
    values: dict[str, Any]  # by the network's names for them
    plans: list[Plan]  # in order, with one for each trip of a loop
    watched: dict[Site, list[Any]]  # an unrolled loop has one for each trip


@dataclass(frozen=True, eq=False)
class HostStep:
    source: SourceOp
    reason: str
    macs: Macs
    node: HostNode
    inputs: Sequence[Slot]
    outputs: Sequence[str]

    @property
    def reads(self) -> list[str]:
        return [slot for slot in self.inputs if isinstance(slot, str)]

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        try:
            results = run_node(self.node, [_fetch(slot, values) for slot in self.inputs])
        except Error as fault:
            raise Error(f"{self.source}: {fault}") from None
        return dict(zip(self.outputs, results, strict=True))


@dataclass(frozen=True, eq=False)
class ChipStep:
    build: Build
    layers: Sequence[str]
    stage: int = 0  # of a pipeline

    @property
    def reads(self) -> list[str]:
        graph = self.build.graph
        return [own for label in graph.inputs for own in graph.labels_by_turn(label)]

    def run(self, values: Mapping[str, Any], arguments: Mapping[str, int]) -> Ran:
        return self.build.run(values, arguments)


@dataclass(frozen=True, eq=False)
class LoopStep:
    """The host counts the trips and reads the condition. Each trip is a run of the body's plans."""

    whole: HostStep
    run_body: Callable[[Mapping[str, Any]], Outcome]

    @property
    def reads(self) -> list[str]:
        return self.whole.reads

    def run(self, values: Mapping[str, Any], taken: list[Plan]) -> dict[str, Any]:
        op = self.whole.source
        (body,) = op.bodies
        slots = dict(zip(op.reads, self.whole.inputs, strict=True))
        count, going, *carried = (_fetch(slots[n], values) if n else None for n in op.inputs)
        outer = zip(op.free, (slots[name] for name in op.captured), strict=True)
        feeds = {name: values[slot] for name, slot in outer if isinstance(slot, str)}
        trips = math.inf if count is None else count.item()
        can_stop = going is not None
        going = np.array(True) if going is None else going
        rows: list[list[Any]] = []
        while len(rows) < trips and going.item():
            if (len(rows) + 1 if can_stop else trips) > limits.TRIPS:
                raise Error(f"{op} does not end within {limits.TRIPS:,} trips, which is the limit.")
            feeds |= zip(body.inputs, [np.array(len(rows), INT64), going, *carried], strict=True)
            results, plans, _ = self.run_body(feeds)
            taken += plans
            condition, *outputs = (results[name] for name in body.outputs)
            going = condition if can_stop else going
            rows.append(outputs[len(carried) :])
            carried = outputs[: len(carried)]
        if not rows and len(op.outputs) > len(carried):  # the host knows what shapes they declare
            return self.whole.run(values)
        return dict(zip(self.whole.outputs, [*carried, *self._stacked(rows)], strict=False))

    def _stacked(self, rows: Sequence[Sequence[Any]]) -> list[Any]:
        try:
            return [np.stack(column) for column in zip(*rows, strict=True)]
        except ValueError:
            raise Error(
                f"{self.whole.source}: Its trips give results of different shapes."
            ) from None


@dataclass(frozen=True, eq=False)
class Remainder:
    """The operators that can be planned only after a run has given their inputs."""

    operators: Sequence[SourceOp]
    blocker: SourceOp
    constants: Mapping[str, Constant]
    needed_as_constants: frozenset[str]

    @property
    def cause(self) -> str:
        """The start of a sentence that says why they have to wait."""
        if self.blocker.kind.rpartition(".")[0] in ONNXRUNTIME_DOMAINS:
            return f"onnxruntime does not give the shapes after {self.blocker} before a run"
        if self.blocker.bodies:
            return f"The path through {self.blocker} depends on data"
        return f"The shapes after {self.blocker} depend on data"


@dataclass(frozen=True, eq=False)
class Plan:
    steps: Sequence[HostStep | ChipStep | LoopStep]
    results: Mapping[str, Slot]  # by the network's name for each value
    remainder: Remainder | None
    users_converters: Mapping[str, str]  # the names of those that took part, by operator type
    filters: Mapping[Site, Filter] = field(default_factory=dict)
    watched: Mapping[Site, Sequence[Slot]] = field(default_factory=dict)
    padded: Mapping[str, Padded] = field(default_factory=dict)  # of the results
    notes: Sequence[str] = ()  # where it departs from the formats that were asked for
    arguments: Mapping[str, int] = field(default_factory=dict)  # for its programs' parameters
    readings: Mapping[ChipStep, Readings] = field(default_factory=dict)  # if a run has taken it
    subgraphs: Sequence[Graph] = ()  # as they were before they were spread over any cards

    @property
    def builds(self) -> list[Build]:
        return [step.build for step in self.steps if isinstance(step, ChipStep)]

    @property
    def need_for_data(self) -> str | None:
        """The start of a sentence that says why only a run can tell all of its cycles."""
        for step in self.steps:
            if isinstance(step, LoopStep):
                return f"The trips of {step.whole.source} are counted as it runs"
        return self.remainder.cause if self.remainder else None

    @cached_property
    def _expiring(self) -> list[list[str]]:
        """For each step, the values that nothing needs after it."""
        last = {label: i for i, step in enumerate(self.steps) for label in step.reads}
        expiring: list[list[str]] = [[] for _ in self.steps]
        wanted = itertools.chain(self.results.values(), *self.watched.values())
        for label in last.keys() - wanted:
            expiring[last[label]].append(label)
        return expiring

    def run(self, feeds: Mapping[str, Any]) -> Outcome:
        taken, readings = [self], {}
        values = dict(feeds)
        for step, expiring in zip(self.steps, self._expiring, strict=True):
            match step:
                case ChipStep():
                    outputs, readings[step] = step.run(values, self.arguments)
                    values |= outputs
                case LoopStep():
                    values |= step.run(values, taken)
                case HostStep():
                    values |= step.run(values)
            for label in expiring:
                del values[label]
        results = {name: _fetch(slot, values) for name, slot in self.results.items()}
        watched = {
            site: [_fetch(slot, values) for slot in slots] for site, slots in self.watched.items()
        }
        if any(readings.values()):
            taken[0] = replace(self, readings=readings)
        return Outcome(results, taken, watched)


def _fetch(slot: Slot, values: Mapping[str, Any]) -> Any:
    return values[slot] if isinstance(slot, str) else slot.array()
