"""Which tilings of a shortlist are worth timing."""

from collections.abc import Callable, Sequence

from mlu_bridges.kernel import ir
from mlu_bridges.tiling.shortlist import Choice
from mlu_bridges.tiling.skeleton import SHORTEST_TRUSTED
from mlu_sim.chip import Chip
from mlu_sim.isa.operands import DRAM
from mlu_sim.timing.costs import kind_of

_CLEARLY_LESS = 0.98
_AS_ESTIMATED = 0.95, 1.03
_DRAM_TO_SPARE = 0.5  # of a kernel's time; with more, copies queue and the estimate can be far off


def contenders(
    kernel: ir.Kernel, chip: Chip, choices: Sequence[Choice], time_first: Callable[[], int]
) -> list[int]:
    """The ranks of those that may beat the first. Others hardly ever do."""
    first, rivals = choices[0], range(1, len(choices))
    savers = [rank for rank in rivals if _saves_work(choices[rank], first)]
    is_trusted = first.alone >= SHORTEST_TRUSTED and not _turns_dram(kernel, chip)
    if is_trusted and not savers and first.dram < _DRAM_TO_SPARE * first.alone:
        return []
    timed = time_first()
    least, most = _AS_ESTIMATED
    ranks = savers if is_trusted and least <= timed / first.alone <= most else rivals
    return [
        rank for rank in ranks if _is_less(max(choices[rank].compute, choices[rank].dram), timed)
    ]


def _saves_work(rival: Choice, first: Choice) -> bool:
    is_close = not _is_less(first.cycles, rival.cycles)
    return _is_less(rival.dram, first.dram) or (is_close and _is_less(rival.compute, first.compute))


def _is_less(cycles: float, others: float) -> bool:
    return cycles < _CLEARLY_LESS * others


def _turns_dram(kernel: ir.Kernel, chip: Chip) -> bool:
    """Whether DRAM loses time between its reads and writes, which the estimate cannot see."""
    stores_there = any(own.memory == DRAM for own in kernel.tensors if own.name in kernel.written)
    return stores_there and kind_of(chip, DRAM) is not None
