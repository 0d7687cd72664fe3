"""LSTM, GRU and RNN. The inputs of all steps are projected at once, and the rest is a loop.

Tensors are [step, direction, batch, width]. Both directions take their steps together.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlu_bridges import products
from mlu_bridges.bind import float_type
from mlu_bridges.builder import Builder
from mlu_bridges.converters.activation import ACTIVATIONS
from mlu_bridges.converters.quantize import quantized_by_its_range
from mlu_bridges.factors import Factor, integer_factor
from mlu_bridges.graph import Node
from mlu_bridges.loops import scan
from mlu_bridges.registry import Op, bridge, constraint, valid
from mlu_sim.dtypes import FLOAT32
from mlu_sim.formula import IDENTITY, Term, apply

_QUANTIZED = "com.microsoft.DynamicQuantizeLSTM"
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"]}
_NAMES = {name.lower(): name for name in ACTIVATIONS}
_PARAMETERS: dict[str, tuple[str, ...]] = {"HardSigmoid": ("alpha", "beta")}
_PARAMETERS |= dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",))


class _Activation(NamedTuple):
    name: str | None  # None if the chip lacks it
    settings: dict[str, float]


def _activations(op: Op) -> list[list[_Activation]]:
    """For each direction."""
    usual = _DEFAULT_ACTIVATIONS.get(op.type, ["Sigmoid", "Tanh", "Tanh"])
    values = {key: list(op.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    found = []
    for name in (_NAMES.get(own.lower()) for own in op.get("activations", usual)):
        keys = _PARAMETERS.get(name or "", ())
        found.append(_Activation(name, {key: values[key].pop(0) for key in keys if values[key]}))
    return [found[first : first + len(usual)] for first in range(0, len(found), len(usual))]


@constraint("Both directions must have the same activations, and none Affine or ScaledTanh.")
def _plain_activations(op: Op) -> str | None:
    first, *others = _activations(op)
    known = all(own.name for own in first) and all(own == first for own in others)
    return None if known else f"they are {op.get('activations')}"


class _Layer:
    """One operator, with what its steps read made ready ahead of the loop."""

    def __init__(self, graph: Builder, op: Op) -> None:
        self.graph, self.op = graph, op
        self.batch_first = bool(op.get("layout"))
        valid(op[0].rank == op[1].rank == op[2].rank == 3, "X, W and R need three axes each.")
        self.x = graph.transpose(op[0], (1, 0, 2)) if self.batch_first else op[0]
        self.directions = op[2].shape[0]
        self.width = op[2].shape[1 if op.type == _QUANTIZED else 2]
        valid(op.get("hidden_size", self.width) == self.width, "R does not fit its hidden_size.")
        self.backwards = {"reverse": [True], "bidirectional": [False, True]}.get(
            op.get("direction"), [False]
        )
        valid(len(self.backwards) == self.directions, "R does not have a part for each direction.")
        number_format = float_type(graph, self.x.dtype)
        # A copy is an activation, which stays on the chip; a constant would be loaded in each step.
        stored = self._as_filter(op[2])
        self.resident = graph.apply(
            IDENTITY, [stored], stored.dtype if op.type == _QUANTIZED else number_format
        )

    def _as_filter(self, w: Node) -> Node:
        return self.graph.transpose(w, (0, 2, 1)) if self.op.type == _QUANTIZED else w

    def activation(self, position: int, clipped: bool = True) -> Callable[[Term], Term]:
        name, settings = _activations(self.op)[0][position]
        assert name
        function, op = ACTIVATIONS[name], Op(name, self.op.version, [], settings)
        limit = self.op.get("clip") if clipped else None
        return lambda x: function(x.max(-limit).min(limit) if limit else x, op)

    def parts(self, x: Node, first: int = 0, stop: int | None = None) -> list[Node]:
        """The gates, or the states, that lie side by side along the last axis."""
        starts = range(0, x.shape[-1], self.width)[first:stop]
        return [self.graph.slice(x, {x.rank - 1: range(at, at + self.width)}) for at in starts]

    def vectors(self, position: int, count: int) -> Node:
        """An optional input with `count` parts for each direction, as [direction, 1, all parts]."""
        shape = self.directions, 1, count * self.width
        given = self.op.optional(position)
        return (
            self.graph.reshape(given, shape)
            if given
            else self.graph.const(np.zeros(shape, FLOAT32))
        )

    def in_own_order(self, x: Node) -> Node:
        """With the steps of each direction in the order in which it takes them, or back."""
        graph, steps = self.graph, range(x.shape[0])
        each = (
            graph.slice(x, {0: steps[::-1] if back else steps, 1: range(i, i + 1)})
            for i, back in enumerate(self.backwards)
        )
        return graph.concat(list(each), 1)

    def projected(self, bias: Node) -> Node:
        graph = self.graph
        steps, batch, depth = self.x.shape
        rows = graph.reshape(self.x, (1, 1, steps * batch, depth))
        w = self._as_filter(self.op[1])
        if self.op.type == _QUANTIZED:
            sums = self._quantized_product(rows, w, scale_position=8)
        else:
            sums = products.real_matmul(graph, rows, w)
        sums = graph.map(operator.add, sums, bias)
        by_step = graph.reshape(sums, (self.directions, steps, batch, sums.shape[-1]))
        return self.in_own_order(graph.transpose(by_step, (1, 0, 2, 3)))

    def recurrence(self, h: Node, gates: range | None = None) -> Node:
        """h by the rows of R for some gates, or for all."""
        graph, w = self.graph, self.resident
        if self.op.type == _QUANTIZED:
            return self._quantized_product(h, w, scale_position=10)
        if gates:
            w = graph.slice(w, {1: range(gates.start * self.width, gates.stop * self.width)})
        return products.matmul(graph, *(Factor(own) for own in (graph.cast(h, w.dtype), w)))

    def _quantized_product(self, x: Node, w: Node, scale_position: int) -> Node:
        graph = self.graph
        w_scale, w_zero = self.op[scale_position], self.op[scale_position + 1]
        columns = w_scale.size // self.directions
        codes, x_scale, x_zero = quantized_by_its_range(graph, x, axes=(2, 3))
        w_zero = graph.reshape(w_zero, (self.directions, columns, 1))
        sums = products.matmul(graph, integer_factor(codes, x_zero), integer_factor(w, w_zero))
        w_scale = graph.reshape(w_scale, (self.directions, 1, columns))
        return graph.map(lambda s, a, b: s * (a * b), sums, x_scale, w_scale, dtype=FLOAT32)

    def run(self, cell: Callable[[Node, Node], Node], bias: Node, states: int = 1) -> list[Node]:
        """`cell` gives the next state from the state and the projected input of a step."""
        graph, op = self.graph, self.op
        initial = graph.concat([self._initial(op.optional(5 + i)) for i in range(states)], 3)
        sequences = [self.projected(bias)]
        others = [self.resident, *filter(None, op.inputs[3:])]
        if not (lengths := op.optional(4)):
            history = self.in_step_order(scan(graph, cell, initial, sequences, others))
            return self._results(*history)

        def step(state: Node, projection: Node, is_within: Node) -> Node:
            return graph.where(is_within, cell(state, projection), state)

        lengths = graph.reshape(lengths, (lengths.size, 1))
        steps = graph.iota(sequences[0].shape, 0)
        within = graph.map(operator.lt, steps, lengths, dtype=np.dtype(bool))
        in_turn = self.in_own_order(graph.broadcast(within, (*sequences[0].shape[:3], 1)))
        outputs, last = self.in_step_order(
            scan(graph, step, initial, [*sequences, in_turn], others)
        )
        return self._results(
            graph.map(lambda y, kept: apply("select", kept, y, 0.0), outputs, within),
            graph.map(lambda y, length: apply("select", length > 0, y, 0.0), last, lengths),
        )

    def in_step_order(self, history: Node) -> tuple[Node, Node]:
        """The outputs of all steps, and the last state."""
        turns = history.shape[0]
        last = self.graph.slice(history, {0: range(turns - 1, turns)})
        return self.in_own_order(self.parts(history)[0]), last

    def _initial(self, given: Node | None) -> Node:
        graph = self.graph
        shape = 1, self.directions, self.x.shape[1], self.width
        if given is None:
            return graph.const(np.zeros(shape, FLOAT32))
        given = graph.transpose(given, (1, 0, 2)) if self.batch_first else given
        return graph.cast(graph.reshape(given, shape), FLOAT32)

    def _results(self, outputs: Node, last: Node) -> list[Node]:
        graph = self.graph
        states = [graph.reshape(own, own.shape[1:]) for own in self.parts(last)]
        if self.batch_first:
            outputs = graph.transpose(outputs, (2, 0, 1, 3))
            states = [graph.transpose(own, (1, 0, 2)) for own in states]
        return [graph.cast(own, self.x.dtype) for own in (outputs, *states)]

    def summed_biases(self, gates: int) -> Node:
        """Those of the input and those of the state, which lie one after the other."""
        both = self.graph.reshape(
            self.vectors(3, 2 * gates), (self.directions, 2, gates * self.width)
        )
        if both.constant:
            return self.graph.const(both.constant.array().astype(FLOAT32).sum(1, keepdims=True))
        return self.graph.reduce("add", both, [1])


@bridge("RNN", needs=[_plain_activations])
def rnn(graph: Builder, op: Op) -> list[Node]:
    layer = _Layer(graph, op)
    activate = layer.activation(0)

    def cell(h: Node, projection: Node) -> Node:
        return graph.map(lambda a, b: activate(a + b), layer.recurrence(h), projection)

    return layer.run(cell, layer.summed_biases(gates=1))


@bridge("GRU", needs=[_plain_activations])
def gru(graph: Builder, op: Op) -> list[Node]:
    layer = _Layer(graph, op)
    gate, activate = layer.activation(0), layer.activation(1)
    biases = layer.vectors(3, 6)
    for_input, for_state = (
        graph.slice(biases, {2: range(n * 3 * layer.width, (n + 1) * 3 * layer.width)})
        for n in (0, 1)
    )
    resets_last = op.get("linear_before_reset")

    def cell(h: Node, projection: Node) -> Node:
        gates = range(3 if resets_last else 2)
        own_biases = graph.slice(for_state, {2: range(len(gates) * layer.width)})
        recurrent = layer.parts(graph.map(operator.add, layer.recurrence(h, gates), own_biases))
        given = layer.parts(projection)
        keep, reset = (graph.map(lambda a, b: gate(a + b), given[i], recurrent[i]) for i in (0, 1))
        if resets_last:
            memory = graph.map(operator.mul, reset, recurrent[2])
        else:
            memory = layer.recurrence(graph.map(operator.mul, reset, h), range(2, 3))
            memory = graph.map(operator.add, memory, layer.parts(for_state)[2])
        new = graph.map(lambda a, b: activate(a + b), given[2], memory)
        return graph.map(lambda keep, new, old: (1.0 - keep) * new + keep * old, keep, new, h)

    return layer.run(cell, for_input)


@bridge("LSTM", _QUANTIZED, needs=[_plain_activations])
def lstm(graph: Builder, op: Op) -> list[Node]:
    layer = _Layer(graph, op)
    gate, activate = layer.activation(0), layer.activation(1)
    finish = layer.activation(2, clipped=False)
    peepholes = layer.parts(layer.vectors(7, 3)) if op.optional(7) else None

    def opening(position: int, sums: list[Node], c: Node) -> Node:
        if peepholes is None:
            return graph.map(gate, sums[position])
        return graph.map(lambda s, p, c: gate(s + p * c), sums[position], peepholes[position], c)

    def cell(state: Node, projection: Node) -> Node:
        h, c = layer.parts(state)
        sums = layer.parts(graph.map(operator.add, layer.recurrence(h), projection))
        admit = opening(0, sums, c)
        keep = (
            graph.map(lambda i: 1.0 - i, admit) if op.get("input_forget") else opening(2, sums, c)
        )
        c = graph.map(lambda f, c, i, new: f * c + i * activate(new), keep, c, admit, sums[3])
        h = graph.map(lambda show, c: show * finish(c), opening(1, sums, c), c)
        return graph.concat([h, c], 3)

    return layer.run(cell, layer.summed_biases(gates=4), states=2)
