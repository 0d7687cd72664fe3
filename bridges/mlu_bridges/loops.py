"""Loops that run on the chip, with a program that does not grow with their turns."""

from collections.abc import Callable, Sequence

from mlu_bridges import graph as ops
from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node


def scan(
    graph: Builder,
    step: Callable[..., Node],
    initial: Node,
    sequences: Sequence[Node],
    others: Sequence[Node],
) -> Node:
    """The states after each turn. `step` gets the state and one part of each of the sequences.

    These all have a first axis for the turns, which is 1 long in the state and in the parts.
    `others` is what else `step` reads.
    """
    turns = sequences[0].shape[0]
    if turns == 1:
        return step(initial, *sequences)
    needs = (*sequences, *others)
    state = graph.add(
        ops.Enter, initial.dtype, initial.shape, initial, needs, turns, len(graph.nodes)
    )
    parts = [graph.add(ops.Turn, own.dtype, (1, *own.shape[1:]), own, state) for own in sequences]
    return graph.add(
        ops.Collect, state.dtype, (turns, *state.shape[1:]), step(state, *parts), state
    )
