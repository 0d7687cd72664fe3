"""The ways to compute attention without storing its scores."""

import math

from mlu_bridges import graph as ops
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.select.attention.running import in_parts, running_softmax
from mlu_bridges.select.attention.two_passes import two_passes
from mlu_bridges.select.attention.whole_rows import whole_rows, whole_rows_after_peaks
from mlu_sim.chip import Chip
from mlu_sim.isa.index import ceil_div

_FEWEST_BLOCKS = 2  # of keys in a part, each as tall as the array
_TALLEST_TILE = 2  # of queries, in heights of the array
_MANY_KEYS = 4  # widths of the array; with fewer, a second pass cannot pay


def attention_kernels(op: ops.Attention, placement: Placement, chip: Chip) -> list[list[Launch]]:
    """The plainest first."""
    views = placement.views
    *batch, queries, _ = views[op.out].shape
    *shared, keys, _ = views[op.k].shape
    rows = math.prod(batch) * queries // math.prod(shared)  # that meet the same keys
    # With under a quarter of the array's height for each core, a third product costs too much.
    fills_the_cores = 4 * math.prod(batch) * queries >= chip.cores * chip.matrix.rows
    has_many_keys = keys >= _MANY_KEYS * chip.matrix.cols
    peaks_may_pay = fills_the_cores and has_many_keys
    if op.rounding:
        plain = [[whole_rows(op, placement, scores_twice)] for scores_twice in (False, True)]
        return [*plain, whole_rows_after_peaks(op, placement)] if peaks_may_pay else plain
    are_read_often = rows > chip.matrix.rows and (has_many_keys or rows > queries)
    shares = are_read_often and chip.cores_per_cluster > 1
    ways = [[running_softmax(op, placement, shares)]]
    if peaks_may_pay:
        ways.append(two_passes(op, placement, shares))
    most_parts = keys // max(_FEWEST_BLOCKS * chip.matrix.rows, chip.matrix.cols)
    # With few enough queries for one tile, no key has to be read twice.
    tiles = {ceil_div(rows, height * chip.matrix.rows) for height in (1, _TALLEST_TILE)}
    if shares:  # or with a head for each core that shares them
        tiles.add(rows // queries * ceil_div(queries, _TALLEST_TILE * chip.matrix.rows))
    counts = {min(chip.cores // (math.prod(shared) * own), most_parts) for own in tiles}
    if op.lookbehind is None:
        ways += [in_parts(op, placement, count, shares) for count in sorted(counts) if count > 1]
    return ways
