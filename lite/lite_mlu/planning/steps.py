"""The steps of a decoder: which plan serves a length, and what the host feeds it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from lite_mlu.network.decoder import IDS, MASK, TOKEN_AXIS, Decoder
from lite_mlu.planning.bounded.bounds import PAST_LENGTH, Bounds
from lite_mlu.planning.plan import ChipStep, Outcome, Plan
from lite_mlu.planning.planner import Planner
from mlu_bridges import graph as ops
from mlu_sim.dtypes import INT32, Array, Shape
from mlu_sim.isa.index import round_up

Arrays: TypeAlias = dict[str, Array]
_LEAST_CAPACITY = 256
_LEAST_SNUG_GROWTH = 64  # tokens; later a sixteenth of the next power of two


@dataclass(frozen=True)
class Step:
    decoder: Decoder
    bounds: Bounds
    plan: Plan
    outputs: Mapping[str, str]  # the network's

    @staticmethod
    def for_run(planner: Planner, decoder: Decoder, shapes: Mapping[str, Shape]) -> Step | None:
        """None if the shapes are not a step's, or if each length needs its own plan."""
        lengths = _lengths(decoder, shapes)
        if lengths is None:
            return None
        past, new = lengths
        roomy = max(1 << (past + new - 1).bit_length(), _LEAST_CAPACITY)
        step = _within(planner, decoder, shapes, roomy)
        if step and step.skips_its_padding:
            return step
        snug = round_up(past + new, max(_LEAST_SNUG_GROWTH, roomy // 16))
        return _within(planner, decoder, shapes, snug)

    @staticmethod
    def for_one_length(
        planner: Planner, decoder: Decoder, shapes: Mapping[str, Shape]
    ) -> Step | None:
        """Without any padding, but with the cache in place."""
        return _within(planner, decoder, shapes, capacity=None)

    @property
    def kept(self) -> set[str]:
        """The presents that its programs write in place."""
        return {own.name for build in self.plan.builds for own in build.program.outputs if own.kept}

    @property
    def skips_its_padding(self) -> bool:
        """Whether the cycles are those of the real length, since only attention reads the cache."""
        presents = self.decoder.cache.items()
        lines = {
            n for pair in presents for n in pair if self._window(pair[0]) not in self.bounds.rings
        }
        others = (step for step in self.plan.steps if not isinstance(step, ChipStep))
        on_chip = all(lines.isdisjoint(step.reads) for step in others)
        in_place = self.kept == set(self.decoder.cache.values())
        return on_chip and in_place and all(_skips(b.graph, lines) for b in self.plan.builds)

    def plan_at(self, past: int) -> Plan:
        return replace(self.plan, arguments=self.bounds.arguments(past))

    def states(self, pasts: Mapping[str, Array]) -> Arrays:
        """The cache as the card holds it. Its padding is zero."""
        states = {name: pasts[name] for name in self.decoder.states}
        for name in self.decoder.cache:
            given, window = pasts[name], self._window(name)
            batch, heads, past, width = given.shape
            first = max(past - self.bounds.places(window) + self.bounds.new, 0)
            states[name] = np.zeros((batch, heads, self.bounds.places(window), width), given.dtype)
            for tokens, places in self._stretches(name, past, range(first, past)):
                states[name][:, :, places] = given[:, :, tokens]
        return states

    def run(self, feeds: Mapping[str, Array], states: Arrays) -> Outcome:
        """`feeds` are all but the cache. The states change, and stand for the presents."""
        mask, cache, kept = feeds[MASK], self.decoder.cache, self.kept
        past = mask.shape[1] - self.bounds.new
        fed: dict[str, Any] = {**feeds, **states, PAST_LENGTH: np.array(past, INT32)}
        fed[MASK] = np.zeros((len(mask), self.bounds.capacity), mask.dtype)
        fed[MASK][:, : mask.shape[1]] = mask
        fed |= {present: states[name] for name, present in cache.items() if present in kept}
        outcome = self.plan_at(past).run(fed)
        values = outcome.values
        for name, padded in self.plan.padded.items():
            size = values[name].shape[padded.axis] - padded.slope * (self.bounds.high - past)
            values[name] = values[name][(slice(None),) * padded.axis + (slice(size),)]
        for name, present in cache.items():
            if present not in kept:
                states[name][:, :, : mask.shape[1]] = values[self.outputs[present]]
        states |= {name: values[self.outputs[own]] for name, own in self.decoder.states.items()}
        return outcome

    def run_once(self, feeds: Mapping[str, Array]) -> Outcome:
        """With the cache among the feeds, and whole presents among the results."""
        states = self.states(feeds)
        outcome = self.run(feeds, states)
        kept = self.kept
        for name, present in self.decoder.cache.items():
            if present in kept and self._window(name) in self.bounds.rings:
                past = feeds[name].shape[TOKEN_AXIS]
                ((_, places),) = self._stretches(name, past, range(past, past + self.bounds.new))
                parts = feeds[name], states[name][:, :, places]
                outcome.values[self.outputs[present]] = np.concatenate(parts, TOKEN_AXIS)
        for name in self.plan.padded:
            outcome.values[name] = outcome.values[name].copy()
        return outcome

    def _window(self, past: str) -> int | None:
        return self.decoder.inputs[past].window

    def _stretches(self, name: str, past: int, tokens: range) -> list[tuple[slice, slice]]:
        """Where these tokens lie in a state. They may wrap round a ring."""
        window = self._window(name)
        size = self.bounds.places(window)
        place = (tokens.start - self.bounds.origin(window, past)) % size
        parts = tokens[: size - place], tokens[size - place :]
        return [
            (slice(part.start, part.stop), slice(start, start + len(part)))
            for part, start in zip(parts, (place, 0), strict=True)
            if part
        ]


def _lengths(decoder: Decoder, shapes: Mapping[str, Shape]) -> tuple[int, int] | None:
    """Of the past and of the new tokens, if the shapes agree on those and neither is 0."""
    pasts = {shapes[name][TOKEN_AXIS] if len(shapes[name]) == 4 else 0 for name in decoder.cache}
    if len(pasts) > 1 or len(shapes[IDS]) != 2 or any(0 in shape for shape in shapes.values()):
        return None
    (past,), (batch, new) = pasts, shapes[IDS]
    return (past, new) if past and shapes[MASK] == (batch, past + new) else None


def _within(
    planner: Planner, decoder: Decoder, shapes: Mapping[str, Shape], capacity: int | None
) -> Step | None:
    past, new = _lengths(decoder, shapes) or (0, 0)
    windows = (decoder.inputs[name].window for name in decoder.cache)
    rings = frozenset(window for window in windows if window and past >= window - 1)
    bounds = Bounds(1, capacity - new, new, rings) if capacity else Bounds(past, past, new, rings)
    greatest = {**shapes, MASK: (shapes[MASK][0], bounds.capacity)}
    for name in decoder.cache:
        batch, heads, _, width = shapes[name]
        greatest[name] = batch, heads, bounds.high, width
    dtypes = {spec.name: spec.dtype for spec in planner.network.inputs}
    known = {name: (dtypes[name], greatest[name]) for name in dtypes if name in greatest}
    plan = planner.step_plan(known, decoder, bounds)
    return Step(decoder, bounds, plan, planner.network.outputs) if plan else None


def _skips(graph: ops.Graph, labels: set[str]) -> bool:
    padded = {name for label, name in graph.inputs.items() if label in labels}
    for op in graph.operators:
        if padded.isdisjoint(op.reads):
            continue
        if isinstance(op, ops.Alias | ops.Append):
            padded.add(op.out)
        elif not (isinstance(op, ops.Attention) and op.parameters):
            return False
    return True
