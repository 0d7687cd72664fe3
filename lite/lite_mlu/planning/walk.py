"""One walk over a network's operators, for known input shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lite_mlu.expansions.emitter import Expansion, Value
from lite_mlu.host.macs import UNCOUNTED, Macs, may_multiply
from lite_mlu.network import SourceOp
from lite_mlu.planning.bodies import macs_inside
from lite_mlu.planning.known import Known
from lite_mlu.planning.placer import HostCall, NeedsData, Placer, Values, judged
from mlu_bridges.builder import Builder
from mlu_bridges.graph.constants import Constant
from mlu_bridges.precision import Precision
from mlu_bridges.refusals import Refusal
from mlu_sim.chip import Chip
from mlu_sim.errors import Error


@dataclass(frozen=True)
class Strategy:
    """Where operators may run, and which values a run gives besides the network's outputs."""

    chip: Chip
    precision: Precision = field(default_factory=Precision)
    held_back: Callable[[SourceOp], str | None] = lambda op: None  # why it must be on the host
    min_subgraph_size: int = 1
    grouping: bool = field(default=True, kw_only=True)
    overrides: Mapping[str, Expansion] = field(default_factory=dict)
    taps: frozenset[str] = frozenset()
    taps_watched: bool = False
    states: Mapping[str, str] = field(default_factory=dict)  # inputs that an output may grow from


class Walk:
    def __init__(
        self, operators: Iterable[SourceOp], known: Mapping[str, Known], strategy: Strategy
    ) -> None:
        self.strategy = strategy
        self.builder = Builder(strategy.chip, strategy.precision)
        self.values = {name: self._given(what) for name, what in known.items()}
        self.host_calls: list[HostCall] = []
        self.watched: dict[tuple[str, str], Value] = {}  # by layer and role
        self.users_converters: dict[str, str] = {}
        # What waits for a shape or a value that only a run gives, and the first cause of that.
        self.deferred: list[SourceOp] = []
        self.blocker: SourceOp | None = None
        self.needed_as_constants: set[str] = set()
        self._unknown: dict[str, SourceOp] = {}
        for op in operators:
            try:
                self._visit(op)
            except Error as fault:
                raise Error(f"{op}: {fault}") from None

    @property
    def host_macs(self) -> Macs:
        """Of all that was walked, whether a result needs it or not."""
        hidden = any(may_multiply(op.kind) for op in self.deferred)
        return sum((call.macs for call in self.host_calls), Macs(complete=not hidden))

    def _given(self, what: Known) -> Value:
        if isinstance(what, Constant):
            return Value(self.builder.const(what))
        return Value(self.builder.tensor(*what) if what else None)

    def _visit(self, op: SourceOp) -> None:
        if cause := next((self._unknown[name] for name in op.reads if name in self._unknown), None):
            return self._defer(op, cause)
        if missing := [name for name in op.reads if name not in self.values]:
            raise Error(f"It reads {missing[0]!r}, an output that lite-mlu does not compute.")
        try:
            try:
                results = self._attempt(op, self.strategy.held_back(op))
            except Refusal as refusal:  # all of an operator goes to the chip, or all to the host
                results = self._attempt(op, str(refusal))
        except NeedsData as need:
            names = [name for name in op.reads if self.values[name] is need.value]
            if not names or need.value.node is None:
                raise Error("It has a parameter that is neither a constant nor a tensor.") from None
            self.needed_as_constants.update(names)
            return self._defer(op, op)
        computed = {
            name: value for name, value in zip(op.outputs, results, strict=False) if name and value
        }
        self.values |= computed
        self._unknown |= {name: op for name, value in computed.items() if value.node is None}
        return None

    def _attempt(self, op: SourceOp, reason: str | None) -> Values:
        """What a failed attempt leaves in the builder is dead, and the partition drops it."""
        placer = Placer(
            op, self.builder, reason, self.strategy.overrides, self.strategy.taps_watched
        )
        inputs = [self.values[name] if name else None for name in op.inputs + op.captured]
        results = placer.place(inputs)
        for call in placer.host_calls:
            inside = self._macs_inside(call, inputs) if call.node.has_subgraphs else call.macs
            self.host_calls.append(replace(call, macs=inside))
        self.users_converters |= placer.users_converters
        self.watched |= {(op.name, role): value for role, value in placer.watched.items()}
        return results

    def _macs_inside(self, call: HostCall, inputs: Values) -> Macs:
        on_host = Strategy(self.strategy.chip, held_back=lambda op: call.reason)

        def count(operators: Sequence[SourceOp], known: Mapping[str, Known]) -> Macs:
            try:
                return Walk(operators, known, on_host).host_macs
            except Error:  # a branch need not be valid for shapes that never take it
                return UNCOUNTED

        with judged(call.node, inputs):
            return macs_inside(call.node, inputs, count)

    def _defer(self, op: SourceOp, cause: SourceOp) -> None:
        self.deferred.append(op)
        self.blocker = self.blocker or cause
        self._unknown.update(dict.fromkeys(op.outputs, cause))
