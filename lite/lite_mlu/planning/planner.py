"""Runs one network on one chip, and remembers the plans and builds for the latest shapes."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lite_mlu.network import Network
from lite_mlu.network.blocks import Block
from lite_mlu.network.decoder import Decoder
from lite_mlu.network.repetition import blocks_of
from lite_mlu.planning.bounded.bounds import Bounds, Unbounded
from lite_mlu.planning.build import Build
from lite_mlu.planning.builds import Builds
from lite_mlu.planning.garbage import without_collections
from lite_mlu.planning.known import Known
from lite_mlu.planning.plan import Outcome, Plan, Remainder
from lite_mlu.planning.plan_maker import make_plan
from lite_mlu.planning.precision.rounding import Site
from lite_mlu.planning.walk.walker import Strategy
from mlu_bridges.compile import Compiler
from mlu_bridges.graph import Graph
from mlu_bridges.graph.constants import Constant
from mlu_sim.errors import Error

CACHED_SHAPES = 32
NEEDS_CALIBRATION = (
    "An integer precision needs calibration data to run or to be saved: pass "
    "calibration=[{'input': array}, ...] or --calibration FILE.npz, or a saved table as scales= "
    "or --scales."
)
_HOST_BYTES = 1 << 30  # kept ready for shapes other than the present one


class Planner:
    def __init__(self, network: Network, strategy: Strategy, builds: Builds | None = None) -> None:
        self.network, self.strategy = network, strategy
        compiler = Compiler(strategy.chip, strategy.techniques, strategy.parallelism, strategy.pins)
        self.builds = builds or Builds(compiler)
        self._plans: OrderedDict[Hashable, Plan | None] = OrderedDict()
        self._lock = threading.RLock()
        self._capacity = CACHED_SHAPES

    @cached_property
    def _blocks(self) -> list[Block]:
        blocks = blocks_of(self.network) if self.strategy.treats_layers_alike else []
        return [own for own in blocks if all(map(self.strategy.pins.agree_on, own.layers))]

    def first_plan(self, inputs: Mapping[str, Known]) -> Plan:
        return self._cached(None, inputs)

    def step_plan(
        self, inputs: Mapping[str, Known], decoder: Decoder, bounds: Bounds
    ) -> Plan | None:
        """None unless the graph shows that it is exact for all lengths within the bounds."""

        def make() -> Plan | None:
            strategy, network = replace(self.strategy, step=(decoder, bounds)), self.network
            # An error may come from the capacity alone. If not, the exact plan will meet it too.
            with contextlib.suppress(Unbounded, Error):
                plan = make_plan(network, inputs, network.outputs, strategy, self, self._blocks)
                return None if plan.need_for_data else plan
            return None

        return self._remembered((bounds, tuple(inputs.items())), make)

    def check_runnable(self) -> None:
        if not self.network.has_weights:
            raise Error(
                f"{self.network.source} has no weights in safetensors or in memory, "
                "so it can only be estimated."
            )
        if self.strategy.recipe.guesses:
            raise Error(NEEDS_CALIBRATION)

    def run(self, feeds: Mapping[str, Any]) -> Outcome:
        self.check_runnable()
        plans: list[Plan] = []
        watched: dict[Site, list[Any]] = {}
        values = dict(feeds)
        remainder = None
        for stage in itertools.count(1):
            fixed = remainder.needed_as_constants if remainder else ()
            known = {name: _known(value, name in fixed) for name, value in values.items()}
            plan = self._cached(remainder, known)
            values, taken, seen = plan.run(values)
            plans += taken
            watched |= seen
            self._capacity = max(self._capacity, CACHED_SHAPES * stage)
            if not (remainder := plan.remainder):
                break
        self.trim_host_memory(plans)
        return Outcome(values, plans, watched)

    def run_for(self, body: Network) -> Callable[[Mapping[str, Any]], Outcome]:
        return Planner(body, self.strategy, self.builds).run

    def _cached(self, remainder: Remainder | None, known: Mapping[str, Known]) -> Plan:
        def make() -> Plan:
            source, blocks = (remainder, []) if remainder else (self.network, self._blocks)
            return make_plan(source, known, self.network.outputs, self.strategy, self, blocks)

        plan = self._remembered((remainder, tuple(known.items())), make)
        assert plan
        return plan

    def _remembered(self, key: Hashable, make: Callable[[], Plan | None]) -> Plan | None:
        with self._lock:
            if key not in self._plans:
                with without_collections():
                    self._plans[key] = make()
            self._plans.move_to_end(key)
            while len(self._plans) > self._capacity:
                self._plans.popitem(last=False)
            return self._plans[key]

    def trim_host_memory(self, in_use: Sequence[Plan]) -> None:
        with self._lock:
            builds = dict.fromkeys(
                b for plan in reversed(self._plans.values()) if plan for b in plan.builds
            )
        held = 0
        needed = {build for plan in in_use for build in plan.builds}
        for build in builds:
            held += 0 if build in needed else build.host_bytes
            if held > _HOST_BYTES and build not in needed:
                build.release()

    def build(self, graph: Graph) -> Build:
        # A prompt's packed weights would lie unused for all its tokens.
        return self.builds.get(graph, packs_ahead=not self.strategy.is_for_prompts)


def _known(value: Any, as_constant: bool) -> Known:
    if not isinstance(value, np.ndarray):
        return None
    return Constant.of(value.copy()) if as_constant else (value.dtype, value.shape)
