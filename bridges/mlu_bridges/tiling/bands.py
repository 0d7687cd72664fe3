"""How many steps a sum takes that starts late or stops early, as attention's does in a band."""

import math
from collections.abc import Mapping

import numpy as np

from mlu_bridges.kernel import ir
from mlu_bridges.tiling.tile import SIDES
from mlu_sim.isa.index import Ints, ceil_div, evaluate, larger, round_up
from mlu_sim.isa.notation import Name


def tiles_visited(axis: ir.Axis, kernel: ir.Kernel, tile: Mapping[Name, Ints], cores: int) -> Ints:
    """On average, on the busiest core."""
    assert axis.stop is not None
    across = math.prod(
        ceil_div(other.size, tile[other.name])
        for other in kernel.axes
        if other.role in SIDES and other.name not in kernel.stops_by
    )
    at_once = ceil_div(cores, across)
    ends: dict[str, Ints] = {parameter.name: parameter.high for parameter in kernel.parameters}
    for other in kernel.axes:
        span = np.minimum(at_once * tile[other.name], other.size)
        if other.name == kernel.diagonal:
            ends[other.name] = _average_end_when_wound(other.size, tile[other.name], span)
        else:
            ends[other.name] = (other.size + span) // 2
    stop = evaluate(axis.stop, ends)
    if axis.start is None:
        return np.minimum(stop / tile[axis.name] + 0.5, ceil_div(axis.size, tile[axis.name]))
    starts = {name: end - tile.get(Name(name), 0) for name, end in ends.items()}
    length = stop - np.maximum(evaluate(axis.start, starts), 0)
    return ceil_div(np.clip(length, 1, axis.size), tile[axis.name])


def _average_end_when_wound(size: int, tile: Ints, span: Ints) -> Ints:
    """If a turn spans so many rows. Two turns even each other out, so only an odd one counts."""
    turns = ceil_div(size, span)
    uneven = larger(turns % 2 * span // turns, tile)
    return np.minimum((round_up(size, tile) + uneven) // 2, size)
