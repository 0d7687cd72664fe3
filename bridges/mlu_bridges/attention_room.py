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
