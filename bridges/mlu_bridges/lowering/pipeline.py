"""Gives a second bank to each buffer that is filled more than once, so copies overlap the work."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from mlu_bridges.kernel import ir
from mlu_sim.isa.notation import Name

BANKS = 2  # one is filled while the other is used


def pipeline(kernel: ir.Kernel, single: Collection[Name] = ()) -> ir.Kernel:
    """The buffers of the tensors in `single` keep to one bank. A held one has a bank a tile."""
    fills = fills_of(kernel)

    def with_banks(buffer: ir.Buffer) -> ir.Buffer:
        count = fills.get(buffer.name, 1)
        if count == 1:
            return buffer
        tensor = kernel.operand[tensor_behind(buffer.name, kernel)]
        if isinstance(tensor, ir.Tensor) and tensor.held:
            return replace(buffer, banks=count)
        return buffer if tensor.name in single else replace(buffer, banks=BANKS)

    return replace(kernel, buffers=tuple(map(with_banks, kernel.buffers)))


def fills_of(kernel: ir.Kernel) -> dict[Name, int]:
    """How often each end of a copy gets a new tile."""
    return dict(_fills(kernel.body, kernel, 1))


def refilled(kernel: ir.Kernel) -> set[Name]:
    """The ends of the copies that run more than once."""
    return {name for name, count in _fills(kernel.body, kernel, 1) if count > 1}


def tensor_behind(name: Name, kernel: ir.Kernel) -> Name:
    """That of which a buffer holds tiles."""
    for copy in (stage for stage in kernel.stages if isinstance(stage, ir.Copy)):
        if name == copy.source and isinstance(kernel.operand[copy.out], ir.Tensor):
            return copy.out
        if name == copy.out and isinstance(kernel.operand[name], ir.Buffer):
            return tensor_behind(copy.source, kernel)
    return name


def _fills(
    body: Sequence[ir.Statement], kernel: ir.Kernel, turns: int
) -> Iterator[tuple[Name, int]]:
    for statement in body:
        if isinstance(statement, ir.Loop):
            yield from _fills(statement.body, kernel, turns * kernel.turns(statement))
        elif isinstance(statement, ir.Copy):
            yield statement.out, turns
            yield statement.source, turns
