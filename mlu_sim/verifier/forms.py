"""Kernels of one form pass the same checks on their tiles, and cost the same."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlu_sim import isa
from mlu_sim.isa.index import Index, variables_of
from mlu_sim.isa.operands import DRAM, GSRAM, Box, View
from mlu_sim.isa.program import Kernel, Let, Loop, Program, Statement


def form_of(kernel: Kernel) -> Kernel:
    """Without its name, where its tensors start, and the real numbers in its formulas."""
    table = kernel.table and replace(kernel.table, memory=_channel(kernel.table.memory), offset=0)
    return Kernel("", (), kernel.cores, _blank_block(kernel.body), table=table)


def parameters_in(kernel: Kernel, program: Program) -> frozenset[str]:
    """Those that its loops and tiles depend on. Where a view starts changes neither."""
    if not program.parameters:
        return frozenset()
    named = (variables_of(index) for index in indices_in(kernel.body) if not isinstance(index, int))
    return frozenset(program.arguments).intersection(frozenset().union(*named))


def indices_in(body: Sequence[Statement]) -> Iterator[Index]:
    for statement in body:
        if isinstance(statement, Loop):
            yield statement.count
            yield from indices_in(statement.body)
        elif isinstance(statement, Let):
            yield statement.value
        elif isinstance(statement, isa.Work):
            for tile in isa.tiles_of(statement):
                yield from (tile.offset, *tile.shape)
            if box := isa.box_of(statement):
                yield from box.origin
            if isinstance(statement, isa.Load):
                yield statement.held


def _blank_block(body: Sequence[Statement]) -> tuple[Statement, ...]:
    return tuple(map(_blank, body))


def _blank(statement: Statement) -> Statement:
    if isinstance(statement, isa.Sync):
        return statement
    match statement:
        case Loop():
            return Loop(statement.variable, statement.count, _blank_block(statement.body))
        case isa.Load() | isa.Gather():
            return replace(statement, source=_anywhere(statement.source))
        case isa.Store():
            return replace(statement, out=_anywhere(statement.out))
        case isa.Collective(out, source) | isa.Send(out, source):
            return replace(statement, out=_at_the_start(out), source=_at_the_start(source))
        case isa.Map():
            return replace(statement, function=statement.formula.outline)
        case isa.Reduce(formula=formula, epilogue=epilogue):
            return replace(statement, formula=formula.outline, epilogue=epilogue.outline)
        case isa.MatMul() | isa.Conv():
            return replace(statement, epilogue=statement.epilogue.outline)
    return statement


def _anywhere(box: Box) -> Box:
    return Box(_at_the_start(box.view), box.origin)


def _at_the_start(view: View) -> View:
    return View(_channel(view.memory), 0, view.dtype, view.shape, view.strides)


def _channel(memory: str) -> str:
    return GSRAM if memory == GSRAM else DRAM
