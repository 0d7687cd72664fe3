"""Integer sums on a host that multiplies uint8 by int8, twice as fast as it does int16.

Less its zero point, x would not fit a byte. So that is taken off the sums instead:

    sum((x - zero) * w) = sum(x * w) - zero * sum(w)
"""

from collections.abc import Sequence
from typing import NamedTuple

from mlu_sim.dtypes import INT8, INT32, value_range
from mlu_sim.execution.native.processor import processor
from mlu_sim.execution.native.product import LANE_BYTES
from mlu_sim.execution.products.packing import Factor, Packing
from mlu_sim.execution.tables.calls import Strided
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.execution.tables.nests import Ending
from mlu_sim.formula import Formula, Term


class Excess(NamedTuple):
    """What the sums of bytes have too much."""

    zero: Factor | int  # of x as uint8. A fed one is its value, less the lowest of its type.
    totals: Strided  # of each column of w, with an offset for each chain

    def taken_off(self, ending: Ending, out: Strided) -> Ending:
        """One that first corrects its sums. The operands have an instance for each chain."""
        totals = self.totals.part(0, 0, out.shape[-1])
        totals = totals.arranged([*[None] * (len(out.shape) - 1), 0])
        zero = self.zero
        fed = [] if isinstance(zero, int) else [zero.values.arranged([None] * len(out.shape))]

        def corrected(total: Term, weights: Term, *rest: Term) -> Term:
            left = zero if isinstance(zero, int) else zero.centred(rest[0])
            return ending.epilogue(total - weights * left, *rest[len(fed) :])

        extras = [totals, *fed, *ending.extras]
        return Ending(Formula.of(corrected, 1 + len(extras)), extras)


def multiplies_as_bytes(filters: Sequence[Factor]) -> bool:
    """Whether the host can, and every weight is int8 once its zero point is taken off."""
    return bool(processor().byte_product_lanes) and all(
        isinstance(w.zero, int)
        and tuple(end - w.zero for end in value_range(w.values.dtype)) == value_range(INT8)
        for w in filters
    )


def excess_of(zero: Factor | int, filters: Packing, memories: Memories) -> Excess | None:
    """`zero` is what remains to be taken off x."""
    if zero == 0:
        return None
    packed = memories.constants[filters.layout.memory].view(INT8)
    row_bytes = filters.panel_width * LANE_BYTES
    panels = packed.reshape(-1, filters.panel_bytes // row_bytes, row_bytes)
    totals = panels.sum(1, dtype=INT32).reshape(-1, LANE_BYTES).sum(1, dtype=INT32)
    columns = filters.size // filters.panel_bytes * filters.panel_width
    offsets = filters.layout.offset // filters.size * columns * INT32.itemsize
    memory = memories.add(totals)
    return Excess(zero, Strided(memory, offsets, INT32, (columns,), (INT32.itemsize,)))
