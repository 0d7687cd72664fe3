"""The steps that run a network, or as much of it as has known shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from lite_mlu.host.macs import Macs
from lite_mlu.host.node import HostNode
from lite_mlu.host.runner import ONNXRUNTIME_DOMAINS, run_node
from lite_mlu.network import SourceOp
from lite_mlu.planning.build import Build
from mlu_bridges.graph.constants import Constant
from mlu_sim.errors import Error

# A constant, or the label under which a run keeps a value.
Slot: TypeAlias = Constant | str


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

    @property
    def reads(self) -> list[str]:
        return list(self.build.graph.inputs)

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return self.build.run(values)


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
        return f"The shapes after {self.blocker} depend on data"


@dataclass(frozen=True, eq=False)
class Plan:
    steps: Sequence[HostStep | ChipStep]
    results: Mapping[str, Slot]  # by the network's name for each value
    remainder: Remainder | None
    users_converters: Mapping[str, str]  # the names of those that took part, by operator type

    @property
    def builds(self) -> list[Build]:
        return [step.build for step in self.steps if isinstance(step, ChipStep)]

    @cached_property
    def _expiring(self) -> list[list[str]]:
        """For each step, the values that nothing needs after it."""
        last = {label: i for i, step in enumerate(self.steps) for label in step.reads}
        expiring: list[list[str]] = [[] for _ in self.steps]
        for label in last.keys() - self.results.values():
            expiring[last[label]].append(label)
        return expiring

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(feeds)
        for step, expiring in zip(self.steps, self._expiring, strict=True):
            values |= step.run(values)
            for label in expiring:
                del values[label]
        return {name: _fetch(slot, values) for name, slot in self.results.items()}


def _fetch(slot: Slot, values: Mapping[str, Any]) -> Any:
    return values[slot] if isinstance(slot, str) else slot.array()
