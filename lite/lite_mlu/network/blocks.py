"""Operators that repeat, as the layers of a transformer do, and the values that they pass on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from lite_mlu.network.ir import Network, SourceOp, in_use
from lite_mlu.network.signatures import is_setting

ByTurn: TypeAlias = tuple[str, ...]  # a name for each turn
_READS_NO_VALUES = ("Shape", "Size", "paddle.shape")


@dataclass(frozen=True, eq=False)
class Block:
    """The first turn is its body, and values have the names that they have there."""

    turns: Sequence[Sequence[SourceOp]]
    stacked: list[ByTurn] = field(default_factory=list)  # constants
    inputs: list[ByTurn] = field(default_factory=list)  # of the network, as are the outputs
    outputs: list[ByTurn] = field(default_factory=list)
    # For what the body reads from before the block: the result that the next turn reads instead.
    carried: dict[str, str] = field(default_factory=dict)
    leaving: dict[str, str] = field(default_factory=dict)  # by the last turn's name for it

    @property
    def layers(self) -> list[ByTurn]:
        return [tuple(op.name for op in column) for column in zip(*self.turns, strict=True)]


def block_of(network: Network, start: int, period: int, count: int) -> Block | None:
    """These operators have equal signatures in each turn. None unless they are wired alike too."""
    operators, stop = network.operators, start + period * count
    block = Block([operators[first : first + period] for first in range(start, stop, period)])
    columns = list(zip(*block.turns, strict=True))
    made = {
        names[0]: names
        for column in columns
        for names in zip(*(op.outputs for op in column), strict=True)
        if names[0]
    }
    read = {
        names for column in columns for names in zip(*(op.inputs for op in column), strict=True)
    }
    if len({names[0] for names in read}) < len(read):  # one value has two roles in the body
        return None
    others = (*operators[:start], *operators[stop:])
    used = {name for op in others for name in op.reads if op.kind not in _READS_NO_VALUES}
    used_later = {name for op in operators[stop:] for name in op.reads}
    is_wired = _sort_inputs(block, sorted(read), made, used, network)
    return block if is_wired and _sort_results(block, made, used_later, network) else None


def _sort_inputs(
    block: Block,
    read: Sequence[ByTurn],
    made: Mapping[str, ByTurn],
    used: set[str],
    network: Network,
) -> bool:
    inside = {name for names in made.values() for name in names}
    private = {spec.name for spec in in_use(network.inputs)} - used - {*network.outputs.values()}
    shared = {names[0] for names in read if len(set(names)) == 1}
    for names in read:
        first, second = names[:2]
        if first in inside:
            if made.get(first) != names:
                return False
        elif len(set(names)) == 1:
            continue
        elif made.get(second, ())[:-1] == names[1:]:
            block.carried[first] = second
        elif all(name in network.constants for name in names):
            if not is_setting(network.constants[first]):  # those are equal
                block.stacked.append(names)
        elif len(private.intersection(names) - shared) == len(names):
            block.inputs.append(names)
            private -= set(names)
        else:
            return False
    return shared.isdisjoint(name for names in block.inputs for name in names)


def _sort_results(
    block: Block, made: Mapping[str, ByTurn], used_later: set[str], network: Network
) -> bool:
    outputs = list(network.outputs.values())
    given = set(outputs)
    for first, names in made.items():
        in_each_turn = given.issuperset(names) and all(outputs.count(name) == 1 for name in names)
        if in_each_turn:
            block.outputs.append(names)
        wanted = {n for n in names if n in used_later or (n in given and not in_each_turn)}
        if wanted - {names[-1]}:
            return False
        if wanted:
            block.leaving[names[-1]] = first
    return bool(block.carried and block.leaving)
