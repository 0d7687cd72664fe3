"""One walk over a network's operators, for known input shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lite_mlu.expansions.emitter import Expansion, Value, Values
from lite_mlu.host.macs import UNCOUNTED, Macs, may_multiply
from lite_mlu.network import SourceOp
from lite_mlu.network.blocks import Block
from lite_mlu.network.decoder import Decoder
from lite_mlu.planning.bounded.bounds import Bounds
from lite_mlu.planning.bounded.growth import Growths, shown
from lite_mlu.planning.bounded.tracking import begin
from lite_mlu.planning.control.host_macs import has_plain_bodies, macs_inside
from lite_mlu.planning.control.sequences import Sequences
from lite_mlu.planning.control.splicing import (
    Splice,
    branch,
    has_inner_loops,
    is_short,
    known_trips,
    number_in,
    scan_as_loop,
    unrolled,
)
from lite_mlu.planning.known import Known, known_of
from lite_mlu.planning.precision.filters import Filter
from lite_mlu.planning.precision.rounding import RESULT, Recipe, Rounder, Site
from lite_mlu.planning.walk.placer import HostCall, NeedsData, Placer, judged, node_of
from lite_mlu.planning.walk.turns import Turn
from mlu_bridges.builder import Builder
from mlu_bridges.graph.constants import Constant
from mlu_bridges.graph.stacks import NotRepeatable
from mlu_bridges.pins import NO_PINS, Pins
from mlu_bridges.precision import Precision
from mlu_bridges.refusals import NotConstant, Refusal
from mlu_bridges.sharding.parallelism import ONE_CARD, Parallelism
from mlu_bridges.techniques import Techniques
from mlu_sim import limits
from mlu_sim.chip import Chip
from mlu_sim.dtypes import FLOAT32
from mlu_sim.errors import Error
from mlu_sim.isa.notation import Name

_SIZED_BY_VALUES = ("Range", "ConstantOfShape")
_SETTING_SIZE = 16  # elements; the pads of eight axes


@dataclass(frozen=True)
class Strategy:
    """Where operators may run, and which values a run gives besides the network's outputs."""

    chip: Chip
    precision: Precision = field(default_factory=Precision)
    held_back: Callable[[SourceOp], str | None] = lambda op: None  # why it must be on the host
    min_subgraph_size: int = 1
    techniques: Techniques = field(default=Techniques(), kw_only=True)
    parallelism: Parallelism = field(default=ONE_CARD, kw_only=True)
    pins: Pins = field(default=NO_PINS, kw_only=True)
    expert_skew: float = field(default=0, kw_only=True)
    is_decoder: bool = field(default=False, kw_only=True)
    recipe: Recipe = field(default_factory=Recipe, kw_only=True)
    # Whether each value that decides a branch or a size gets a plan. If not, the host takes over.
    waits: bool = field(default=True, kw_only=True)
    overrides: Mapping[str, Expansion] = field(default_factory=dict)
    taps: frozenset[str] = frozenset()
    taps_watched: bool = False
    step: tuple[Decoder, Bounds] | None = (
        None  # if the plan is a decoder's, with its cache in place
    )

    @property
    def is_for_prompts(self) -> bool:
        """Whether its plans are a decoder's, other than the step for each single token."""
        return self.is_decoder and not (self.step and self.step[1].new == 1)

    @property
    def treats_layers_alike(self) -> bool:
        """Whether one body could stand for the layers of a block."""
        recipe = self.recipe
        is_tailored = recipe.rounds_anything or recipe.roundings or recipe.storage
        is_inspected = self.looks_inside or self.taps or self.overrides
        is_selective = self.precision.layers or self.min_subgraph_size > 1
        return self.techniques.blocks and not (is_tailored or is_inspected or is_selective)

    @property
    def looks_inside(self) -> bool:
        """Whether the host, too, has to open bodies and functions, for the products in them."""
        return self.taps_watched or self.recipe.on_host


class Walk:
    def __init__(
        self,
        operators: Iterable[SourceOp],
        known: Mapping[str, Known],
        strategy: Strategy,
        blocks: Sequence[Block] = (),
        wanted: Sequence[str] = (),
    ) -> None:
        """Of a block, only the body is visited. The `wanted` values are looked up afterwards."""
        self._known = known
        self.turns: list[Turn] = []
        self.strategy = strategy
        self.builder = Builder(
            strategy.chip, strategy.precision, strategy.techniques, strategy.expert_skew
        )
        pending = _with_blocks(operators, blocks)
        unread = _only_stacked(pending) - set(wanted) if blocks else set()
        self.values = {
            name: self._given(what) for name, what in known.items() if name not in unread
        }
        self.growths: Growths | None = None
        self.fed: dict[str, Value] = {}  # by label, in the place of the inputs or beside them
        if strategy.step:
            self.growths, self.fed = begin(*strategy.step, self.values, self.builder)
        self.host_calls: list[HostCall] = []
        self.watched: dict[Site, list[Value]] = {}  # an unrolled loop has one for each trip
        self.filters: dict[Site, Filter] = {}
        self.layers: dict[Name, str] = {}  # by the node that is their first result
        self._rounder = Rounder(strategy.recipe, strategy.precision)
        self._dequantized: set[str] = set()
        self.users_converters: dict[str, str] = {}
        self.notes: list[str] = []
        # What waits for a shape or a value that only a run gives, and the first cause of that.
        self.deferred: list[SourceOp] = []
        self.blocker: SourceOp | None = None
        self.needed_as_constants: set[str] = set()
        self._unknown: dict[str, SourceOp] = {}
        # The given values that would settle some of that. A few integers are worth a build each.
        self.decisive: set[str] = set()
        self._sources = {n: {n} for n, value in self.values.items() if _is_a_setting(value)}
        self._sequences = Sequences()
        self._pending = pending[::-1]
        self._operators = len(self._pending)
        while self._pending:
            item = self._pending.pop()
            if isinstance(item, Block):
                self._repeat(item)
            else:
                self._visit_by_name(item)
        self._make_real([*wanted, *sorted(strategy.taps)])

    @property
    def host_macs(self) -> Macs:
        """Of all that was walked, whether a result needs it or not."""
        hidden = any(may_multiply(op.kind) for op in self.deferred)
        return sum((call.macs for call in self.host_calls), Macs(complete=not hidden))

    def _given(self, what: Known) -> Value:
        if isinstance(what, Constant):
            return Value(self.builder.const(what))
        return Value(self.builder.tensor(*what) if what else None)

    def _repeat(self, block: Block) -> None:
        turn = Turn(block, len(self.turns), self.builder)
        self.turns.append(turn)
        inside = turn.enter(self.values | self.fed, self._known)
        outside = {name: self.values[name] for name in inside}
        off_the_chip = len(self.host_calls) + len(self.deferred)
        self.values |= inside
        for op in block.turns[0]:
            self._visit_by_name(op)
        if len(self.host_calls) + len(self.deferred) > off_the_chip:
            raise NotRepeatable
        passed_on = (*block.carried, *block.carried.values(), *block.leaving.values())
        ends = (outside.get(name) or self.values.get(name) for name in passed_on)
        if self.growths and not self.growths.of.keys().isdisjoint(ends):
            raise NotRepeatable
        self.values |= turn.leave(self.values) | outside

    def _visit_by_name(self, op: SourceOp) -> None:
        try:
            if splice := self._sequences.spliced(op, self.values):
                self._splice(splice)
            else:
                self._make_real(op.reads)
                self._visit(op)
        except Error as fault:
            raise Error(f"{op}: {fault}") from None

    def _make_real(self, names: Iterable[str]) -> None:
        """Have the host put together the sequences among them."""
        for maker in filter(None, map(self._sequences.on_the_host, names)):
            self._visit(maker)

    def _visit(self, op: SourceOp) -> None:
        if cause := next((self._unknown[name] for name in op.reads if name in self._unknown), None):
            return self._defer(op, cause)
        if missing := [name for name in op.reads if name not in self.values]:
            raise Error(f"It reads {missing[0]!r}, an output that lite-mlu does not compute.")
        try:
            results = self._place(op)
        except NeedsData as need:
            names = [name for name in op.reads if self.values[name] is need.value]
            if not names or need.value.node is None:
                raise Error("It has a parameter that is neither a constant nor a tensor.") from None
            self.needed_as_constants.update(names)
            self.decisive.update(*(self._sources.get(name, ()) for name in names))
            return self._defer(op, op)
        computed = {
            name: value for name, value in zip(op.outputs, results, strict=False) if name and value
        }
        self.values |= computed
        self._unknown |= {name: op for name, value in computed.items() if value.node is None}
        varying = [name for name in op.reads if not self.values[name].constant]
        if varying and not op.bodies and all(name in self._sources for name in varying):
            sources = set().union(*(self._sources[name] for name in varying))
            self._sources |= dict.fromkeys(computed, sources)
            if op.kind in _SIZED_BY_VALUES and self.strategy.waits:
                self.decisive |= sources
                self.blocker = self.blocker or op
        return None

    def _place(self, op: SourceOp) -> Values:
        reason = self.strategy.held_back(op)
        inputs = [self.values[name] if name else None for name in op.inputs + op.captured]
        if op.bodies and self.growths:
            shown(self.growths.of.keys().isdisjoint(inputs))
        if has_plain_bodies(op):
            # Only ONNX's own can run on the host as a whole. Calibration has to see inside.
            must_open = not op.attributes
            if must_open or reason is None or self.strategy.looks_inside:
                opened = self._open(op, inputs, may_wait=must_open or self.strategy.waits)
                if opened is not None:
                    return opened
                reason = reason or "Data decides its path, and an estimate has none."
        try:
            return self._attempt(op, inputs, reason)
        except Refusal as refusal:  # all of an operator goes to the chip, or all to the host
            if self.strategy.waits and isinstance(refusal, NotConstant):
                for value in filter(None, inputs):
                    if value.node and value.node.name == refusal.node and _may_decide(op, value):
                        raise NeedsData(value) from None
            return self._attempt(op, inputs, str(refusal))

    def _open(self, op: SourceOp, inputs: Values, may_wait: bool) -> Values | None:
        """Walk the operators of a body next, or have the host drive it. None if neither can be."""
        if op.kind == "If":
            condition = inputs[0] if op.inputs else None
            if not (condition and condition.node and condition.node.size == 1):
                raise Error("Its condition is not one truth value.")
            if condition.constant:
                return self._splice(branch(op, bool(number_in(condition))))
            if may_wait:
                raise NeedsData(condition)
            return None
        trips = known_trips(op, inputs)
        if op.kind == "Scan":
            opens = trips and (may_wait or is_short(trips, len(op.bodies[0].operators)))
            return self._splice(scan_as_loop(op, trips, inputs)) if trips and opens else None
        if trips and is_short(trips, self._length_of_a_trip(op, trips)):
            return self._splice(unrolled(op, range(trips)))
        if not may_wait:
            return None
        results = [Value(None) for _ in op.outputs]
        given = list(filter(None, inputs))
        self.host_calls.append(
            HostCall(op, "", node_of(op), given, results, Macs(), only_counts=True)
        )
        return results

    def _length_of_a_trip(self, op: SourceOp, trips: int) -> float:
        """In operators, with those of inner loops. It is endless if the host has to drive one."""
        own = len(op.bodies[0].operators)
        if not (has_inner_loops(op) and is_short(trips, own)):
            return own
        last = unrolled(op, range(trips - 1, trips))
        known = {name: known_of(self.values[name]) for name in op.reads} | last.constants
        trial = Walk(last.operators, known, replace(self.strategy, step=None))
        is_driven = any(call.only_counts for call in trial.host_calls)
        return math.inf if is_driven else trial._operators

    def _splice(self, splice: Splice) -> Values:
        self._operators += len(splice.operators)
        if self._operators > limits.NODES:
            raise Error(
                f"With its bodies the model has over {limits.NODES:,} operators, the limit."
            )
        self.values |= {name: self._given(what) for name, what in splice.constants.items()}
        self._pending += reversed(splice.operators)
        return []

    def _attempt(self, op: SourceOp, inputs: Values, reason: str | None) -> Values:
        """What a failed attempt leaves in the builder is dead, and the partition drops it."""
        strategy = self.strategy
        placer = Placer(
            op,
            self.builder,
            reason,
            strategy.overrides,
            strategy.looks_inside,
            self._rounder,
            self._dequantized,
            self.growths,
        )
        self.builder.notes = []
        results = list(placer.place(inputs))
        self.notes += self.builder.notes if reason is None else []
        first = next(iter(results), None)
        if first and first.node and not first.constant and first.dtype == FLOAT32:
            self.layers.setdefault(first.node.name, op.name)
            if op.name in (strategy.recipe.stored or ()):
                placer.watch(RESULT, first)
                if placer.rounds:
                    results[0] = self._rounder.result(placer, op.name, first)
        for call in placer.host_calls:
            inside = self._macs_inside(call, inputs) if call.node.has_subgraphs else call.macs
            self.host_calls.append(replace(call, macs=inside))
        self.users_converters |= placer.users_converters
        for role, value in placer.watched.items():
            self.watched.setdefault(Site(op.name, role), []).append(value)
        self.filters |= {Site(op.name, role): own for role, own in placer.filters.items()}
        return results

    def _macs_inside(self, call: HostCall, inputs: Values) -> Macs:
        on_host = Strategy(self.strategy.chip, held_back=lambda op: call.reason)

        def count(operators: Sequence[SourceOp], known: Mapping[str, Known]) -> Macs:
            try:
                return Walk(operators, known, on_host).host_macs
            except Error:  # a branch need not be valid for shapes that never take it
                return UNCOUNTED

        with judged(call.node, inputs):
            return macs_inside(call.source, inputs, count)

    def _defer(self, op: SourceOp, cause: SourceOp) -> None:
        self.deferred.append(op)
        self.blocker = self.blocker or cause
        self._unknown.update(dict.fromkeys(op.outputs, cause))


def _with_blocks(operators: Iterable[SourceOp], blocks: Sequence[Block]) -> list[SourceOp | Block]:
    """Each block in the place of its operators."""
    places = {op: block for block in blocks for turn in block.turns for op in turn}
    return list(dict.fromkeys(places.get(op, op) for op in operators))


def _only_stacked(items: Sequence[SourceOp | Block]) -> set[str]:
    """The constants that only the later turns of blocks read."""
    blocks = [item for item in items if isinstance(item, Block)]
    visited = [item for item in items if isinstance(item, SourceOp)]
    visited += [op for block in blocks for op in block.turns[0]]
    read = {name for op in visited for name in op.reads}
    return {name for block in blocks for names in block.stacked for name in names} - read


def _is_a_setting(value: Value) -> bool:
    node = value.node
    return bool(
        node and not node.constant and node.size <= _SETTING_SIZE and node.dtype.kind in "biu"
    )


def _may_decide(op: SourceOp, value: Value) -> bool:
    """Of floats, only a Resize's scales are worth a build for each value."""
    is_scales = op.kind in ("Resize", "Upsample") and value.tensor.size <= _SETTING_SIZE
    return is_scales or _is_a_setting(value)
