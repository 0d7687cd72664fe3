"""Says why a kernel cannot have the tiles that a user has asked for."""

import numpy as np

from mlu_bridges.kernel import ir
from mlu_bridges.lowering.layout import capacity
from mlu_bridges.tiling.candidates import (
    CUT_ROLES,
    Footprint,
    fewest_banks,
    pinned_extents,
    rules_for,
)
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
    if "columns" not in pin:  # then they could be a whole panel
        tile |= {own.dims[-1].axis: own.panel for own in kernel.tensors if own.panel}
    broken = (reason for holds, reason in rules_for(kernel, tile) if not holds)
    return next(broken, "They do not fit with any choice of the other sizes.")
