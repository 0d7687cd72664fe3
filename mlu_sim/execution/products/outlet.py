"""Where a product's sums go, and through which formula, as they leave the host's registers."""

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.execution.native.nest_operands import LaneAccess
from mlu_sim.execution.native.product_band import ROW_AXIS, Finish
from mlu_sim.execution.tables.calls import FLAGS, Strided, values_at
from mlu_sim.execution.tables.literals import bits_of, without_literals
from mlu_sim.execution.tables.loops import pace_of
from mlu_sim.execution.tables.nests import NO_ENDING, Ending
from mlu_sim.formula import literal_register
from mlu_sim.isa.index import Ints

_MOST_STEPS = 12  # a routine has a copy of the formula for each vector of a block


def can_leave_through(out: Strided, ending: Ending) -> bool:
    """Whether the formula is short, and its operands have whole vectors along the columns."""
    is_dense = pace_of(out, out.step(-1)) == "dense"
    has_strides = any(pace_of(own, own.step(-1)) == "strided" for own in ending.extras)
    return is_dense and not has_strides and len(ending.epilogue.steps) <= _MOST_STEPS


class Outlet:
    """The operands' last axis is the columns, and the others are rows."""

    def __init__(
        self, out: Strided, ending: Ending = NO_ENDING, leaders: Array | None = None
    ) -> None:
        """`leaders` has, for each instance, the first of those that share its call."""

        def access(extra: Strided) -> LaneAccess:
            moves = any(map(extra.step, range(len(extra.shape) - 1)))
            if leaders is not None:
                moves |= bool(np.any(values_at(extra.offset, leaders) != extra.offset))
            pace = pace_of(extra, extra.step(-1))
            return LaneAccess(extra.dtype, pace, still=() if moves else (ROW_AXIS,))

        self.operands = [out, *ending.extras]
        epilogue, self._literals = without_literals(ending.epilogue)
        accesses = (LaneAccess(out.dtype, "dense"), *map(access, ending.extras))
        self.finish = Finish(epilogue, accesses, tuple(map(literal_register, self._literals)))

    def arguments(self, instances: Array | None = None) -> list[Ints]:
        """For the calls of these instances, or of all."""
        chosen = (own if instances is None else own.at(instances) for own in self.operands)
        pointers = (word for operand in chosen for word in operand.pointer)
        return [*pointers, *map(bits_of, self._literals), FLAGS, 0]
