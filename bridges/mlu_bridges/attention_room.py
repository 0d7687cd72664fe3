"""Whether a core can hold the tiles of a fused attention."""

from mlu_bridges.graph import Node
from mlu_sim.chip import Chip

# Of rows as long as a head: what a core must have room for, in either of its memories.
_LEAST_ROWS = 16


def has_room(chip: Chip, k: Node, v: Node, other_operands: int) -> bool:
    """For k[..., S, D] and v[..., E, S]."""
    row_bytes = k.shape[-1] * k.dtype.itemsize + v.shape[-2] * v.dtype.itemsize
    needed = _LEAST_ROWS * row_bytes + 64 * other_operands
    return needed <= min(chip.nram_bytes - 512, chip.wram_bytes)


def has_room_for_whole_rows(chip: Chip, k: Node, v: Node, queries: int, masks: int) -> bool:
    """All keys and values of a head, beside the scores of enough queries to be worth it."""
    keys, depth, width = *k.shape[-2:], v.shape[-2]
    filters = keys * (depth * k.dtype.itemsize + width * v.dtype.itemsize)
    # Scores, weights, and two banks of each mask, query and result at their widest.
    row_bytes = keys * (6 + 16 * masks) + 24 * (depth + width) + 1024
    return (
        2 * filters + 256 <= chip.wram_bytes
        and min(queries, _LEAST_ROWS) * row_bytes <= chip.nram_bytes
    )
