"""Gives a second bank to each buffer that is filled more than once, so copies overlap the work."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlu_bridges.kernel import ir
from mlu_sim.isa.notation import Name

BANKS = 2  # one is filled while the other is used


def pipeline(kernel: ir.Kernel) -> ir.Kernel:
    fills = dict(_fills(kernel.body, kernel, 1))
    buffers = (replace(own, banks=min(fills.get(own.name, 1), BANKS)) for own in kernel.buffers)
    return replace(kernel, buffers=tuple(buffers))


def _fills(
    body: Sequence[ir.Statement], kernel: ir.Kernel, turns: int
) -> Iterator[tuple[Name, int]]:
    """How often each end of a copy gets a new tile."""
    for statement in body:
        if isinstance(statement, ir.Loop):
            yield from _fills(statement.body, kernel, turns * kernel.turns(statement))
        elif isinstance(statement, ir.Copy):
            yield from ((name, turns) for name in (statement.out, statement.source))
