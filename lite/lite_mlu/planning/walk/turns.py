"""Gives the body of a block the values of any turn, and takes the last turn's out of it."""

from collections.abc import Mapping
from dataclasses import replace

from lite_mlu.expansions.emitter import Value
from lite_mlu.network.blocks import Block, ByTurn
from lite_mlu.planning.known import Known
from mlu_bridges import graph as ops
from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_bridges.graph.constants import Constant
from mlu_bridges.graph.stacks import NotRepeatable, stack_of
from mlu_bridges.refusals import Refusal


class Turn:
    """One walk over the body, which stands for all turns."""

    def __init__(self, block: Block, number: int, builder: Builder) -> None:
        self.block = block
        self.outputs: dict[ByTurn, Value] = {}
        self._number = number
        self._builder = builder
        self._carries: list[Node] = []

    def enter(self, values: Mapping[str, Value], known: Mapping[str, Known]) -> dict[str, Value]:
        """What the body reads in the place of the first turn's own."""
        builder, inside = self._builder, {}
        builder.block = self._number
        for names in self.block.stacked:
            members = [known[name] for name in names]
            constants = [member for member in members if isinstance(member, Constant)]
            if len(constants) < len(members):  # one is fed in the place of its default
                raise NotRepeatable
            inside[names[0]] = Value(builder.const(stack_of(constants)))
        for names in self.block.inputs:
            first = values[names[0]]
            if len({known[name] for name in names}) > 1 or not first.node or first.constant:
                raise NotRepeatable
            builder.nodes[first.node.name] = replace(first.node, block=self._number)
        self._name_the_layer(0)
        for name in self.block.carried:
            initial = _plain(values.get(name))
            carry = self._add(ops.Carry, initial, self._number, len(self._carries))
            self._carries.append(carry)
            inside[name] = Value(carry)
        return inside

    def leave(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """What later operators read of the last turn."""
        nexts = tuple(_plain(values.get(name)) for name in self.block.carried.values())
        for carry, following in zip(self._carries, nexts, strict=True):
            if (carry.dtype, carry.shape) != (following.dtype, following.shape):
                raise NotRepeatable
        if any(names[0] not in values for names in self.block.outputs):
            raise NotRepeatable
        self.outputs = {names: values[names[0]] for names in self.block.outputs}
        self._builder.block = None
        self._name_the_layer(-1)

        def left(value: Value | None) -> Value:
            if value and value.constant and not value.constant.turns:
                return value
            return Value(
                self._add(ops.Leave, _plain(value), self._number, tuple(self._carries), nexts)
            )

        return {last: left(values.get(first)) for last, first in self.block.leaving.items()}

    def _name_the_layer(self, position: int) -> None:
        op = self.block.turns[0][position]
        self._builder.layer, self._builder.layer_type = op.name, op.type

    def _add(self, kind: type[ops.Carry | ops.Leave], x: Node, *settings: object) -> Node:
        try:
            return self._builder.add(kind, x.dtype, x.shape, x, *settings)
        except Refusal:
            raise NotRepeatable from None


def _plain(value: Value | None) -> Node:
    if value is None or value.node is None or not value.node.size:
        raise NotRepeatable
    return value.node
