"""Every operand stays inside its memory."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.errors import Error
from mlu_sim.isa.index import Index, Operation, evaluate
from mlu_sim.isa.operands import SRAM, Box, Tile, View
from mlu_sim.trace import Scope, Site
from mlu_sim.verifier.declarations import Extent
from mlu_sim.verifier.signatures import expect


def lies_inside(box: Box, tile: Tile, scope: Scope) -> bool:
    """Whether a copy between the two never needs padding."""
    return all(map(scope.stays_within, box.origin, tile.shape, box.view.shape))


def view_reached(work: isa.Work, ranges: Mapping[str, range]) -> View | None:
    """All that a copy may touch outside the core, in any turn and with any argument."""
    if not (box := isa.box_of(work)):
        return None
    view = box.view
    if isinstance(work, isa.Gather):
        view = _with_axis(view, work.count, work.stride)
    return in_all_turns(view, ranges)


def in_all_turns(view: View, ranges: Mapping[str, range]) -> View:
    if isinstance(view.offset, int):
        return view
    expect(_is_affine(view.offset), "A view's offset grows evenly with each variable.")
    lowest = {name: values.start for name, values in ranges.items()}
    start = evaluate(view.offset, lowest)
    for name, values in ranges.items():
        step = evaluate(view.offset, lowest | {name: values.start + 1}) - start
        expect(step % view.dtype.itemsize == 0, "A view's offset grows by whole elements.")
        view = _with_axis(view, len(values), step // view.dtype.itemsize)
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


def check_tile_bounds(site: Site, room: Mapping[str, int], chip: Chip) -> None:
    """There is so much `room` in each memory."""
    work, scope = site.work, site.scope
    for hull in (use.hull for use in site.uses):
        if hull.start < 0 or hull.end > room[hull.memory]:
            raise Error(
                f"Overflow: a tile takes bytes {hull.start:,} to {hull.end:,} of {hull.memory}, "
                f"which holds {room[hull.memory]:,}."
            )
    match work:
        case isa.Store(box, tile):
            expect(lies_inside(box, tile, scope), "A store stays inside its view.")
        case isa.Gather(tile, box):
            expect(lies_inside(box, tile, scope), "A gather stays inside its view.")
        case isa.Load(tile, box) if tile.memory == SRAM:
            _check_cluster_agrees(scope, tile, box, chip.cores_per_cluster)


def check_view(view: View, writes: bool, memory: Extent) -> None:
    expect(memory.is_writable or not writes, "Inputs and constants are read-only.")
    expect(min(view.shape, default=1) >= 1, "A view's extents are positive.")
    start, end = view.span
    if start < 0 or end > memory.bytes:
        raise Error(
            f"Overflow: a view takes bytes {start:,} to {end:,} of {view.memory}, "
            f"which holds {memory.bytes:,}."
        )


def _check_cluster_agrees(scope: Scope, tile: Tile, box: Box, cluster_size: int) -> None:
    """A load into SRAM happens once for each cluster, so its cores must ask for the same."""
    rule = "The cores of a cluster disagree on a load into their SRAM."
    places = np.flatnonzero(scope.active)
    leaders = places - scope.instances[1] % cluster_size
    leader_of = places.searchsorted(leaders)
    expect((places[leader_of] == leaders).all(), rule)
    for value in scope.values((tile.offset, *tile.shape, *box.origin)):
        expect(isinstance(value, int) or (value == value[leader_of]).all(), rule)
