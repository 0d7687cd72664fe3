"""Each instruction as calls of native routines."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from mlu_sim import isa
from mlu_sim.execution.products.packing import Factor
from mlu_sim.execution.products.sums import sum_calls
from mlu_sim.execution.products.unpacking import Unpacker
from mlu_sim.execution.reductions.calls import Operands, reduce_calls
from mlu_sim.execution.tables.calls import NativeCall, Strided
from mlu_sim.execution.tables.forwarding import Forwarding, Standin
from mlu_sim.execution.tables.memories import Memories, Workspace
from mlu_sim.execution.tables.nests import NO_ENDING, Ending, loop_call
from mlu_sim.execution.tables.padding import padded_copy, padding_of
from mlu_sim.formula import IDENTITY, Formula, Term, apply
from mlu_sim.isa.index import Ints
from mlu_sim.isa.operands import WRAM, Tile
from mlu_sim.trace import Scope, Site


def lower(site: Site, forwarding: Forwarding, memories: Memories) -> list[NativeCall]:
    work, scope = site.work, site.scope

    def read(tile: Tile) -> Strided:
        return memories.find(forwarding.source(site, tile), scope)

    def factor(tile: Tile, zero: Tile | int) -> Factor:
        return Factor(read(tile), read(zero) if isinstance(zero, Tile) else zero)

    if isinstance(work, isa.Store):
        target = memories.resolve(work.out, work.source, scope)
        return [loop_call(target, [read(work.source)], IDENTITY)]
    out = memories.find(forwarding.results.get(site) or Standin.itself(work.out), scope)
    workspace = Workspace(memories)
    match work:
        case isa.Load(tile, box, fill):
            source = Factor(memories.resolve(box, tile, scope), 0)
            return padded_copy(out, source, scope.values(box.origin), box.view.shape, fill)
        case isa.Gather(tile, box, indices, count, stride):
            inputs = [memories.resolve(box, tile, scope), read(indices)]
            step = stride * tile.dtype.itemsize * (count > 1)
            return [loop_call(out, inputs, IDENTITY, gather=(count, step))]
        case isa.Move(_, source_tile):
            return [loop_call(out, [read(source_tile)], IDENTITY)]
        case isa.Map(tile, tiles):
            inputs = list(map(read, tiles))
            ahead = _to_the_next_tiles(inputs) if tile.memory == WRAM else {}
            return [loop_call(out, inputs, work.formula, ahead=ahead)]
    ending = _ending(work, read)
    is_apart = _is_apart(work, scope)
    if isinstance(work, isa.Reduce):
        padding = padding_of(forwarding.source(site, work.inputs[0]), scope, memories)
        operands = Operands(out, list(map(read, work.inputs)), ending, padding)
        if is_apart:
            return reduce_calls(work, operands, memories, workspace)
        sums = workspace.take(work.sum_type, out.shape)
        calls = reduce_calls(
            work, operands._replace(out=sums, ending=NO_ENDING), memories, workspace
        )
    else:
        unpacker = Unpacker(read, workspace)
        x, w = unpacker.factors(work, factor(work.x, work.x_zero), factor(work.w, work.w_zero))
        in_place = work.partial is None or (
            work.partial == work.out
            and site not in forwarding.results
            and (site, work.partial) not in forwarding.sources
        )
        room = out if in_place and is_apart and work.epilogue == IDENTITY else None
        calls, sums = sum_calls(work, out.shape, x, w, memories, workspace, room)
        if unpacker.calls:  # each core unpacks other values to the same place
            calls = [*unpacker.calls, *(call._replace(prepares=False) for call in calls)]
        if sums is out:
            return calls
    return [*calls, loop_call(out, [sums, *ending.extras], ending.epilogue)]


def _to_the_next_tiles(inputs: Sequence[Strided]) -> dict[int, Ints]:
    """Narrow weights come from main memory, so those of the next instance are fetched early."""
    moving = ((number, own.offset) for number, own in enumerate(inputs) if np.ndim(own.offset))
    return {number: np.diff(offsets, append=offsets[-1]) for number, offsets in moving}


def _ending(work: isa.Reduce | isa.Product, read: Callable[[Tile], Strided]) -> Ending:
    """Any partial sums are its first extra."""
    if work.partial is None:
        return Ending(work.epilogue, list(map(read, work.extras)))
    kind = work.kind if isinstance(work, isa.Reduce) else "add"

    def finish(total: Term, partial: Term, *extras: Term) -> Term:
        return work.epilogue(apply(kind, partial, total), *extras)

    extras = list(map(read, [work.partial, *work.extras]))
    return Ending(Formula.of(finish, 1 + len(extras)), extras)


def _is_apart(work: isa.Reduce | isa.MatMul | isa.Conv, scope: Scope) -> bool:
    """Whether its result may be written while it still sums."""
    ending = [own for own in (work.partial, *work.extras) if own == work.out]
    reads = Counter(isa.tiles_read(work)) - Counter(ending)
    return not any(scope.hull(work.out).overlaps(scope.hull(tile)) for tile in reads)
