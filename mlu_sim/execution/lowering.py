"""Each instruction as calls of native routines."""

from mlu_sim import isa
from mlu_sim.execution.products.packing import Factor
from mlu_sim.execution.products.sums import sum_calls
from mlu_sim.execution.products.unpacking import Unpacker
from mlu_sim.execution.tables.calls import NativeCall, Strided, is_one, loop_call
from mlu_sim.execution.tables.forwarding import Forwarding, Standin
from mlu_sim.execution.tables.memories import Memories, Workspace
from mlu_sim.execution.tables.padding import padded_copy
from mlu_sim.formula import IDENTITY, Formula, Term, apply
from mlu_sim.isa.operands import WRAM, Tile
from mlu_sim.trace import Site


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
            widens = tile.memory == WRAM
            return [loop_call(out, list(map(read, tiles)), work.formula, streams=widens)]
        case isa.Reduce(_, tiles, kind, formula):
            direct = work.partial is None and work.epilogue == IDENTITY
            sums = out if direct else workspace.take(work.sum_type, out.shape)
            calls: list[NativeCall] = []
            terms = list(map(read, tiles))
            if len(terms) == 2:
                calls, terms[1] = _as_filter(terms[1], out, workspace)
            calls.append(loop_call(sums, terms, formula, kind))
            if direct:
                return calls
        case _:
            unpacker = Unpacker(read, workspace)
            x, w = unpacker.factors(work, factor(work.x, work.x_zero), factor(work.w, work.w_zero))
            kind = "add"
            in_place = work.partial is None or (
                work.partial == work.out
                and site not in forwarding.results
                and (site, work.partial) not in forwarding.sources
            )
            reads = (scope.hull(tile) for tile in isa.tiles_read(work) if tile is not work.partial)
            is_apart = not any(map(scope.hull(work.out).overlaps, reads))
            room = out if in_place and is_apart and work.epilogue == IDENTITY else None
            calls, sums = sum_calls(work, out.shape, x, w, memories, workspace, room)
            if unpacker.calls:  # each core unpacks other values to the same place
                calls = [*unpacker.calls, *(call._replace(prepares=False) for call in calls)]
            if sums is out:
                return calls

    def finish(total: Term, *rest: Term) -> Term:
        if work.partial:
            return work.epilogue(apply(kind, rest[0], total), *rest[1:])
        return work.epilogue(total, *rest)

    inputs = [sums, *map(read, filter(None, [work.partial, *work.extras]))]
    return [*calls, loop_call(out, inputs, Formula.of(finish, len(inputs)))]


def _as_filter(w: Strided, out: Strided, workspace: Workspace) -> tuple[list[NativeCall], Strided]:
    """What many results share is first laid along their last axis, to be read in whole vectors."""
    kept = [axis for axis, extent in enumerate(out.shape) if not is_one(extent)]
    is_shared = any(is_one(w.shape[axis]) for axis in kept[:-1])
    if not is_shared or w.step(kept[-1]) in (0, w.dtype.itemsize):
        return [], w
    order = [*(axis for axis in range(len(w.shape)) if axis != kept[-1]), kept[-1]]
    room = workspace.take(w.dtype, tuple(w.shape[axis] for axis in order))
    packed = room.arranged([order.index(axis) for axis in range(len(order))])
    return [loop_call(packed, [w], IDENTITY)], packed
