"""An operand of a product, in its compute type."""

from dataclasses import dataclass, field

import numpy as np

from mlu_bridges.graph import Node
from mlu_bridges.refusals import valid
from mlu_sim.dtypes import FLOAT32, Array


@dataclass(frozen=True, eq=False)
class Factor:
    """It stands for (node - zero) * scale, times any further scales.

    The scale is one number, or for the second operand a vector over the output channels.
    """

    node: Node
    scale: Array = field(default_factory=lambda: np.ones((), FLOAT32))
    zero: Node | int = 0
    by_row: Node | None = None  # with size 1 along the sum
    by_block: Node | None = None  # of MXFP4 activations, as [..., block]
    is_sparse: bool = False  # whether it was pruned to 2:4


def integer_factor(node: Node, zero: Node | None) -> Factor:
    """An operand that the model multiplies as integers."""
    if zero is None:
        return Factor(node)
    # Symmetric weights come with the same zero point for each channel. A number needs no load.
    if zero.constant and len(values := np.unique(zero.constant.array())) == 1:
        return Factor(node, zero=int(values[0]))
    return Factor(node, zero=zero)


def check_zero_point(zero: Node | None, channels: int) -> None:
    count = zero.size if zero else 1
    valid(count in (1, channels), f"There are {count} zero points for {channels} channels.")
