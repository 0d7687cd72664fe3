"""Makes one box of the tiles that a kernel stores.

A chip's tiles are narrow strips of their tensors, and the host reads memory fastest in order. The
addresses are still the instructions': if one does not fit the pattern, the tiles stay as they are.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.execution.tables.calls import NEXT_MEMORY, Strided, is_one, values_at
from mlu_sim.execution.tables.forwarding import Standin
from mlu_sim.isa.index import greatest, least
from mlu_sim.isa.operands import Box
from mlu_sim.trace import Scope


def coalesced(
    operands: Sequence[Strided], stored: Standin, scope: Scope, instances: Array
) -> list[Strided] | None:
    """The first operand is the result, which is `stored`. All gain its tensor's axes, in front.

    The operands have an entry for each of the `instances`.
    """
    assert isinstance(stored.place, Box)
    origins, extents = (
        np.stack([np.broadcast_to(values_at(own, instances), instances.shape) for own in values], 1)
        for values in map(scope.values, ((0, *stored.place.origin), (1, *stored.tile.shape)))
    )
    origins = origins - origins.min(0)
    sizes = (origins + extents).max(0).tolist()
    # The verifier has shown that no two overlap.
    if extents.prod(1).sum() != math.prod(sizes):
        return None
    own_axes = {axis + 1: own for own, axis in enumerate(stored.axes) if axis is not None}
    within = {axis: own for axis, own in own_axes.items() if not is_one(operands[0].shape[own])}
    wholes = [_whole(operand, origins, sizes, within) for operand in operands]
    return None if None in wholes else list(filter(None, wholes))


def _whole(
    operand: Strided, origins: Array, sizes: Sequence[int], within: dict[int, int]
) -> Strided | None:
    """`within` gives, for each axis of the tensor along which the tiles are long, the operand's."""
    offsets = np.broadcast_to(operand.offset, len(origins))
    fitted = np.linalg.lstsq(origins - origins[0], offsets - offsets[0])[0]
    steps = [
        operand.step(within[axis]) if axis in within else round(step)
        for axis, step in enumerate(fitted.tolist())
    ]
    starts = offsets - origins @ np.array(steps)
    left = [1 if axis in within.values() else own for axis, own in enumerate(operand.shape)]
    leaves_its_memory = max(map(abs, steps)) >= NEXT_MEMORY // 2
    if leaves_its_memory or any(least(own) != greatest(own) for own in (starts, *left)):
        return None
    shape = [size if step else 1 for size, step in zip(sizes, steps, strict=True)]
    return replace(
        operand,
        offset=int(starts[0]),
        shape=(*shape, *map(greatest, left)),
        strides=(*steps, *operand.strides),
    )
