"""Says why a kernel cannot have the tiles that a user has asked for."""

import math

import numpy as np

from mlu_bridges.kernel import ir
from mlu_bridges.lowering.layout import capacity
from mlu_bridges.tiling.candidates import CUT_ROLES, Footprint, fewest_banks, pinned_extents
from mlu_sim.chip import Chip


def why_not_pinned(kernel: ir.Kernel, chip: Chip) -> str:
    """A role that is not pinned is given single elements."""
    tile, pin = dict(kernel.tile), dict(kernel.pin)
    for role in CUT_ROLES:
        axes = kernel.axes_with(role)
        extents = pinned_extents(axes, pin.get(role, 1))
        tile |= {axis.name: extent for axis, extent in zip(axes, extents, strict=True)}
    summed = kernel.axes_with("sum")
    is_cut = np.array(any(tile[axis.name] < axis.size for axis in summed))
    left = Footprint(kernel, chip, tile, is_cut).left(fewest_banks(kernel, is_cut))
    needs = {memory: (size - int(left[memory]), size) for memory, size in capacity(chip).items()}
    lacks = [
        f"{need:,} bytes of {memory.upper()}, where a core has {size:,}"
        for memory, (need, size) in needs.items()
        if need > size
    ]
    if lacks:
        return f"They need at least {', and '.join(lacks)}."
    for tensor in kernel.tensors:
        if tensor.panel and "columns" in pin and tile[tensor.dims[-1].axis] % tensor.panel:
            return f"Its weights are in panels, so columns has to be a multiple of {tensor.panel}."
    terms = math.prod(tile[axis.name] for axis in summed)
    for stage in kernel.stages:
        if isinstance(stage, ir.Product) and stage.most_terms and terms > stage.most_terms:
            return f"A sum of over {stage.most_terms:,} terms could overflow."
    return "They do not fit with any choice of the other sizes."
