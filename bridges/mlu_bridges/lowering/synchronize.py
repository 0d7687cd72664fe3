"""Adds the waits that order a kernel's queues.

A buffer that one queue fills for another has two events. Its writer waits for `free` and signals
`full`, and its reader does the reverse, so the next tile arrives while the present one is in use.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from mlu_bridges.kernel import ir
from mlu_bridges.lowering.pipeline import refilled
from mlu_sim import isa
from mlu_sim.isa.notation import Name


def synchronize(kernel: ir.Kernel, early: Collection[Name] = (), fenced: bool = True) -> ir.Kernel:
    """The buffers in `early` are filled ahead of their queue's barrier, if it is `fenced`."""
    return replace(kernel, body=tuple(_Synchronizer(kernel, early, fenced).run()))


def queue_of(stage: ir.Stage, kernel: ir.Kernel) -> isa.Queue:
    if isinstance(stage, ir.Exchange):
        return "exchange"
    if not isinstance(stage, ir.Copy):
        return "load" if isinstance(stage, ir.Gather) else "compute"
    out = kernel.operand[stage.out]
    if isinstance(out, ir.Tensor):
        return "store"
    if isinstance(kernel.operand[stage.source], ir.Buffer):
        return "move"
    return "fetch" if out.memory == "sram" else "load"


class _Synchronizer:
    def __init__(self, kernel: ir.Kernel, early: Collection[Name], fenced: bool) -> None:
        self.kernel, self.early = kernel, early
        self.refilled = refilled(kernel)
        self.fenced: set[isa.Queue] = set(() if fenced else isa.QUEUES)
        work = [stage for stage in kernel.stages if not isinstance(stage, ir.Copy)]
        self.worker = queue_of(work[0], kernel)
        copies = [stage for stage in kernel.stages if isinstance(stage, ir.Copy)]
        self.stored = {copy.source for copy in copies if queue_of(copy, kernel) == "store"}
        self.onward = {copy.source: copy.out for copy in copies}
        self.indices = {kernel.buffer_after(own.indices) for own in kernel.tensors if own.indices}

    def run(self) -> Iterator[ir.Statement]:
        yield from self._fence(self.worker)
        yield from self._block(self.kernel.body)

    def _fence(self, queue: isa.Queue) -> Iterator[isa.Barrier]:
        if queue not in self.fenced:
            self.fenced.add(queue)
            yield isa.Barrier(queue)

    def _block(self, body: Sequence[ir.Statement]) -> Iterator[ir.Statement]:
        """A block brings tiles in, works, and stores."""
        copies = [statement for statement in body if isinstance(statement, ir.Copy)]
        stores = [copy for copy in copies if copy.source in self.stored]
        fills = [copy for copy in copies if copy.source not in self.stored]
        late = self._that_can_wait(fills, body)
        first = (copy for copy in fills if copy not in late)
        for copy in sorted(first, key=lambda copy: not self._arrives_early(copy.out)):
            yield from self._fill(copy)
        last_loop = next((own for own in reversed(body) if isinstance(own, ir.Loop)), None)
        for statement in body:
            if isinstance(statement, ir.Loop):
                for copy in late if statement is last_loop else ():
                    yield from self._fill(copy)
                yield statement.around(self._block(statement.body))
            elif isinstance(statement, ir.Stage) and not isinstance(statement, ir.Copy):
                if statement.out in self.stored:
                    yield from self._await_room(statement.out, self.worker)
                yield statement
        for copy in stores:
            yield from _hand_over(copy.source, self.worker, "store")
            yield copy
            yield from self._release(copy.source, "store")
        for copy in fills:
            if copy.out not in self.onward:
                yield from self._release(copy.out, self._reader(copy.out))

    def _reader(self, buffer: Name) -> isa.Queue:
        """Of one that a copy fills."""
        return (
            "move" if buffer in self.onward else "load" if buffer in self.indices else self.worker
        )

    def _that_can_wait(
        self, fills: Sequence[ir.Copy], body: Sequence[ir.Statement]
    ) -> list[ir.Copy]:
        """Only the last step of a sum reads them. Sooner, they would hold the filter up."""
        work = [statement for statement in body if not isinstance(statement, ir.Copy)]
        if len(work) < 2 or not all(isinstance(statement, ir.Loop) for statement in work):
            return []
        earlier = (own for own in ir.walk(work[:-1]) if isinstance(own, ir.Stage))
        urgent = self.indices.union(self.early, *(stage.reads for stage in earlier))
        loads = (copy for copy in fills if queue_of(copy, self.kernel) == "load")
        return [copy for copy in loads if copy.out not in urgent]

    def _arrives_early(self, name: Name) -> bool:
        """Whether the buffer at the end of its route does."""
        return self.onward.get(name, name) in self.early

    def _fill(self, copy: ir.Copy) -> Iterator[ir.Statement]:
        queue = queue_of(copy, self.kernel)
        if copy.out not in self.early:
            yield from self._fence(queue)
        yield from self._await_room(copy.out, queue)
        yield copy
        yield from _hand_over(copy.out, queue, self._reader(copy.out))
        if queue == "move":
            yield from self._release(copy.source, queue)

    def _banks(self, name: Name) -> int:
        buffer = self.kernel.operand[name]
        assert isinstance(buffer, ir.Buffer)
        return buffer.banks

    def _await_room(self, name: Name, writer: isa.Queue) -> Iterator[isa.Sync]:
        if name in self.refilled:
            yield _wait_for_room(name, writer, self._banks(name))

    def _release(self, name: Name, reader: isa.Queue) -> Iterator[isa.Sync]:
        if name in self.refilled:
            yield _give_room(name, reader)


@functools.lru_cache(maxsize=256)
def _hand_over(name: Name, writer: isa.Queue, reader: isa.Queue) -> tuple[isa.Signal, isa.Wait]:
    return isa.Signal(writer, f"{name}_full"), isa.Wait(reader, f"{name}_full")


@functools.lru_cache(maxsize=256)
def _wait_for_room(name: Name, writer: isa.Queue, banks: int) -> isa.Wait:
    return isa.Wait(writer, f"{name}_free", banks)


@functools.lru_cache(maxsize=256)
def _give_room(name: Name, reader: isa.Queue) -> isa.Signal:
    return isa.Signal(reader, f"{name}_free")
