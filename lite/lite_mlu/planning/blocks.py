"""What a plan has to know of the blocks that a walk has kept."""

from collections.abc import Iterator, Mapping, Sequence

from lite_mlu.planning.partition import Key, Subgraph, key_of
from lite_mlu.planning.walk.placer import HostCall
from lite_mlu.planning.walk.turns import Turn
from mlu_bridges import graph as ops
from mlu_bridges.graph import Graph
from mlu_bridges.graph.stacks import NotRepeatable


def check_whole(whole: Graph, parts: Sequence[Subgraph | HostCall], turns: Sequence[Turn]) -> None:
    """Each block has to lie in one subgraph, and to give only what it says."""
    members = whole.in_blocks
    given = [key_of(value) for turn in turns for value in turn.outputs.values()]
    subgraphs = [part for part in parts if isinstance(part, Subgraph)]
    homes = {pair for n, part in enumerate(subgraphs) for pair in _blocks_in(part, n, whole)}
    left = {op.block for part in subgraphs for op in part.operators if isinstance(op, ops.Leave)}
    leaking = {name for part in subgraphs for name in part.outputs if name in members}
    is_whole = len(homes) == len(left) == len(turns)
    if not (is_whole and len(leaking) == len(given) and leaking == set(given)):
        raise NotRepeatable


def _blocks_in(part: Subgraph, number: int, whole: Graph) -> Iterator[tuple[int, int]]:
    for op in part.operators:
        block = op.block if isinstance(op, ops.Leave) else whole.in_blocks.get(op.out)
        if block is not None:
            yield block, number


def described(turn: Turn, labels: Mapping[Key, str], outputs: Mapping[str, str]) -> ops.Block:
    """`outputs` are the network's."""
    block = turn.block
    label_of = {name: label for label, name in outputs.items()}
    given = [tuple(label_of[name] for name in names) for names in turn.outputs]
    for own, value in zip(given, turn.outputs.values(), strict=True):
        if labels[key_of(value)] != own[0]:  # it is also another output, or an input
            raise NotRepeatable
    return ops.Block(len(block.turns), tuple(block.layers), (*block.inputs, *given))
