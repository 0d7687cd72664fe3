"""Which tilings of a shortlist are worth timing, once the first has been timed."""

from collections.abc import Sequence

from mlu_bridges.kernel import ir
from mlu_bridges.tiling.shortlist import Choice
from mlu_bridges.tiling.skeleton import SHORTEST_TRUSTED
from mlu_sim.chip import Chip
from mlu_sim.isa.operands import DRAM
from mlu_sim.timing.costs import kind_of

_AS_ESTIMATED = 0.8, 0.99  # of the estimate, which adds penalties to break ties
_CLEARLY_LESS = 0.98


def contenders(kernel: ir.Kernel, chip: Chip, choices: Sequence[Choice], timed: int) -> list[int]:
    """The ranks of those that may beat the `timed` cycles of the first. Others hardly ever do."""
    first = choices[0]
    is_trusted = _bears_out(timed, first) and not _turns_dram(kernel, chip)

    def may_win(own: Choice) -> bool:
        if not _is_less(max(own.compute, own.dram), timed):
            return False
        is_close = not _is_less(first.cycles, own.cycles)
        saves_work = _is_less(own.compute, first.compute) or _is_less(own.dram, first.dram)
        return (is_close and saves_work) if is_trusted else (is_close or saves_work)

    return [rank for rank, own in enumerate(choices) if rank and may_win(own)]


def _is_less(cycles: float, others: float) -> bool:
    return cycles < _CLEARLY_LESS * others


def _bears_out(timed: int, choice: Choice) -> bool:
    least, most = _AS_ESTIMATED
    return timed >= SHORTEST_TRUSTED and least <= timed / choice.cycles <= most


def _turns_dram(kernel: ir.Kernel, chip: Chip) -> bool:
    """Whether DRAM loses time between its reads and writes, which the estimate cannot see."""
    stores_there = any(own.memory == DRAM for own in kernel.tensors if own.name in kernel.written)
    return stores_there and kind_of(chip, DRAM) is not None
