"""Kernels of one form pass the same checks on their tiles, and cost the same."""

from collections.abc import Sequence
from dataclasses import replace

from mlu_sim import isa
from mlu_sim.isa.operands import DRAM, GSRAM, Box
from mlu_sim.isa.program import Kernel, Loop, Statement


def form_of(kernel: Kernel) -> Kernel:
    """Without its name, where its tensors start, and the real numbers in its formulas."""
    return Kernel("", (), kernel.cores, _blank_block(kernel.body))


def _blank_block(body: Sequence[Statement]) -> tuple[Statement, ...]:
    return tuple(map(_blank, body))


def _blank(statement: Statement) -> Statement:
    match statement:
        case Loop():
            return replace(statement, body=_blank_block(statement.body))
        case isa.Load() | isa.Gather():
            return replace(statement, source=_anywhere(statement.source))
        case isa.Store():
            return replace(statement, out=_anywhere(statement.out))
        case isa.Map():
            return replace(statement, function=statement.formula.outline)
        case isa.Reduce(formula=formula, epilogue=epilogue):
            return replace(statement, formula=formula.outline, epilogue=epilogue.outline)
        case isa.MatMul() | isa.Conv():
            return replace(statement, epilogue=statement.epilogue.outline)
    return statement


def _anywhere(box: Box) -> Box:
    channel = GSRAM if box.view.memory == GSRAM else DRAM
    return Box(replace(box.view, memory=channel, offset=0), box.origin)
