"""Every operand stays inside its memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlu_sim import isa, limits
from mlu_sim.chip import Chip
from mlu_sim.errors import Error
from mlu_sim.isa.index import Index, Operation, ceil_div, evaluate
from mlu_sim.isa.operands import LOCAL_MEMORIES, NRAM, SCRATCH_MEMORIES, SRAM, WRAM, Box, Tile, View
from mlu_sim.isa.program import Kernel, Program, Repeat
from mlu_sim.trace import Scope, Site
from mlu_sim.verifier.signatures import expect


def capacities(chip: Chip, gsram_bytes: int) -> dict[str, int]:
    """The bytes that tiles may use in each memory."""
    own_sram = chip.sram_bytes - ceil_div(gsram_bytes, chip.clusters)
    return {NRAM: chip.nram_bytes, WRAM: chip.wram_bytes, SRAM: own_sram}


def check_declarations(program: Program) -> None:
    names = Counter(buffer.memory for buffer in program.buffers)
    names.update(LOCAL_MEMORIES + SCRATCH_MEMORIES)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise Error(f"The program has two memories called {repeated[0]!r}.")
    _check_repeats(program.body, frozenset())
    for buffer in program.buffers:
        limits.check_tensor(f"The tensor {buffer.name!r}", buffer.shape, buffer.dtype.itemsize)
    expect(min(program.dram_bytes, program.gsram_bytes) >= 0, "Scratch sizes are not negative.")
    expect(
        capacities(program.chip, program.gsram_bytes)[SRAM] >= 0,
        f"Overflow: {program.gsram_bytes:,} bytes of gsram do not fit in the clusters' SRAM.",
    )
    expect(
        sum(program.memory_sizes.values()) <= limits.ESTIMATED_BYTES,
        f"The program needs more DRAM than the limit of {limits.ESTIMATED_BYTES >> 30:,} GiB.",
    )


def _check_repeats(body: Sequence[Kernel | Repeat], defined: frozenset[str]) -> None:
    for repeat in (part for part in body if isinstance(part, Repeat)):
        expect(repeat.count >= 1 and repeat.body, "A repeat runs a kernel at least once.")
        expect(repeat.variable not in defined, f"{repeat.variable!r} is defined twice.")
        _check_repeats(repeat.body, defined | {repeat.variable})


def lies_inside(box: Box, tile: Tile, scope: Scope) -> bool:
    """Whether a copy between the two never needs padding."""
    return all(map(scope.stays_within, box.origin, tile.shape, box.view.shape))


def view_reached(work: isa.Work, repeats: Sequence[Repeat]) -> View | None:
    """All that a copy may touch outside the core, in any turn of the repeats."""
    if not (box := isa.box_of(work)):
        return None
    view = box.view
    if isinstance(work, isa.Gather):
        view = _with_axis(view, work.count, work.stride)
    if isinstance(view.offset, int):
        return view
    names = [repeat.variable for repeat in repeats]
    expect(_is_affine(view.offset), "A view's offset grows evenly with each repeat.")
    start = evaluate(view.offset, dict.fromkeys(names, 0))
    for repeat in repeats:
        step = evaluate(view.offset, dict.fromkeys(names, 0) | {repeat.variable: 1}) - start
        expect(step % view.dtype.itemsize == 0, "A view's offset grows by whole elements.")
        view = _with_axis(view, repeat.count, step // view.dtype.itemsize)
    return replace(view, offset=start)


def _with_axis(view: View, size: int, stride: int) -> View:
    return replace(view, shape=(*view.shape, size), strides=(*view.strides, stride))


def _is_affine(index: Index) -> bool:
    match index:
        case Operation("+" | "-", left, right):
            return _is_affine(left) and _is_affine(right)
        case Operation("*", int(), other) | Operation("*", other, int()):
            return _is_affine(other)
    return not isinstance(index, Operation)


def check_tile_bounds(site: Site, program: Program) -> None:
    work, scope = site.work, site.scope
    room = capacities(program.chip, program.gsram_bytes)
    for tile in isa.tiles_of(work):
        # In Python's integers first, where a huge stride cannot wrap around.
        extents = zip(tile.shape, tile.strides, strict=True)
        reach = sum((scope.greatest(extent) - 1) * stride for extent, stride in extents)
        expect(reach <= limits.MEMORY_BYTES, f"Overflow: a tile reaches far outside {tile.memory}.")
        hull = scope.hull(tile)
        if hull.start < 0 or hull.end > room[tile.memory]:
            raise Error(
                f"Overflow: a tile takes bytes {hull.start:,} to {hull.end:,} of {tile.memory}, "
                f"which holds {room[tile.memory]:,}."
            )
    match work:
        case isa.Store(box, tile):
            expect(lies_inside(box, tile, scope), "A store stays inside its view.")
        case isa.Gather(tile, box):
            expect(lies_inside(box, tile, scope), "A gather stays inside its view.")
        case isa.Load(tile, box) if tile.memory == SRAM:
            _check_cluster_agrees(scope, tile, box, program.chip.cores_per_cluster)


def check_view(work: isa.Work, view: View, program: Program, sizes: dict[str, int]) -> None:
    if view.memory not in sizes:
        raise Error(f"No input, output, constant or scratch memory is called {view.memory!r}.")
    if isinstance(work, isa.Store):
        writable = SCRATCH_MEMORIES + tuple(buffer.memory for buffer in program.outputs)
        expect(view.memory in writable, "Inputs and constants are read-only.")
    expect(min(view.shape, default=1) >= 1, "A view's extents are positive.")
    start, end = view.span
    if start < 0 or end > sizes[view.memory]:
        raise Error(
            f"Overflow: a view takes bytes {start:,} to {end:,} of {view.memory}, "
            f"which holds {sizes[view.memory]:,}."
        )


def _check_cluster_agrees(scope: Scope, tile: Tile, box: Box, cluster_size: int) -> None:
    """A load into SRAM happens once for each cluster, so its cores must ask for the same."""
    rule = "The cores of a cluster disagree on a load into their SRAM."
    cores = np.arange(scope.active.shape[-1])
    numbers = np.cumsum(scope.active).reshape(scope.active.shape) - 1
    leaders = cores - cores % cluster_size
    expect(scope.active[..., leaders][scope.active].all(), rule)
    leader_of = numbers[..., leaders][scope.active]
    for value in scope.values((tile.offset, *tile.shape, *box.origin)):
        expect(isinstance(value, int) or (value == value[leader_of]).all(), rule)
