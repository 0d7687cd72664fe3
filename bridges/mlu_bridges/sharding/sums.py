"""What a product needs of its operands, to compute only a part of its sum."""

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.sharding.split import Split
from mlu_bridges.sharding.ties import Needs, Nodes, along, needs
from mlu_sim.dtypes import Array, Shape
from mlu_sim.isa.notation import Name


def depth_of(op: ops.Product, nodes: Nodes) -> Shape:
    """The axes of a matrix's terms: those of its codes, and the terms within a code."""
    codes = np.broadcast_shapes(*(nodes[name].shape for name in (op.w, *op.w_extras)))
    return (*codes[-op.depth_axes :], op.terms_in_a_code)


def needs_for_terms(op: ops.Product, picks: Array, nodes: Nodes) -> Needs | None:
    """None if the terms that a card `picks` would tear packed weights apart."""
    terms = Split(nodes[op.x].shape[-1:], {0: picks})
    packed = terms.reshaped(depth_of(op, nodes))
    # What the array unpacks by itself comes in whole blocks.
    divisible = {0} if op.w_scales or op.w_places else {0, 1}
    if not packed or not packed.picks.keys() <= divisible:
        return None
    found = needs(op, Split(nodes[op.out].shape), nodes)
    assert found
    sides = (
        ((op.x, op.x_zero), [0], terms),
        ((op.x_scales,), [0], packed),
        ((*op.w_parts, op.w_zero), range(op.depth_axes), packed),
    )
    for names, axes, split in sides:
        found |= {own: along(nodes[own], axes, split) for own in names if isinstance(own, Name)}
    return found
