"""Any two accesses to the same bytes are ordered, unless both only read."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mlu_sim import isa
from mlu_sim.compiled import compiled
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.isa.operands import LOCAL_MEMORIES, View
from mlu_sim.isa.text import spell_instruction
from mlu_sim.trace import EARLIER_KERNELS, Region, Scope, Site, Trace

_QUEUE_COUNT = len(isa.QUEUES)
_MEMORY_BITS = 40
_NO_ACCESSES = np.empty((0, 4), np.int64)


class Access(NamedTuple):
    site: Site
    region: Region
    writes: bool
    fenced: bool  # whether it follows a barrier
    view: View | None


Footprint: TypeAlias = list[Access]


def check_tile_races(trace: Trace) -> None:
    _check_tiles(trace)
    for site in trace.work:
        if isinstance(site.work, isa.Store) and not _stores_once(site.work, site.scope):
            memory = site.work.out.view.memory
            instruction = spell_instruction(site.work)
            raise Error(f"Race on {memory}: this stores to some bytes twice: {instruction}")


def check_shared(trace: Trace, views: Mapping[Site, View]) -> Footprint:
    """Nothing orders the cores within a kernel, so what one stores no other may touch."""
    follows_a_barrier = _clocks(trace)[:, _QUEUE_COUNT]
    shared, local = [], []
    for site in trace.work:
        is_fenced = bool(follows_a_barrier[site.first_step])
        local += [Access(site, use.hull, use.writes, is_fenced, None) for use in site.uses]
        if view := views.get(site):
            stores = isinstance(site.work, isa.Store)
            shared.append(Access(site, Region(view.memory, *view.span), stores, is_fenced, view))
    for a, b in itertools.combinations(shared, 2):
        if conflict(a, b):
            raise _race(a.site, b.site, a.region.memory, "within a kernel nothing")
    return shared + local


def check_overlap(earlier: Footprint, later: Footprint) -> None:
    """What a kernel does ahead of its barriers happens while the one before still runs."""
    by_memory = defaultdict(list)
    for other in earlier:
        by_memory[other.region.memory].append(other)
    for access in (access for access in later if not access.fenced):
        for other in by_memory[access.region.memory]:
            if conflict(access, other) and not _in_one_queue(access, other):
                raise _race(other.site, access.site, access.region.memory, "no barrier")


def _in_one_queue(a: Access, b: Access) -> bool:
    """A core's queue keeps its order from kernel to kernel. Tiles are not shared with others."""
    return a.view is None and a.site.queue == b.site.queue


def conflict(a: Access, b: Access) -> bool:
    if not ((a.writes or b.writes) and a.region.overlaps(b.region)):
        return False
    return not (a.view and b.view and _interleaved(a.view, b.view))


def _interleaved(a: View, b: View) -> bool:
    """Whether two views keep to different columns of the same rows, as a concat's parts do."""
    strides = [stride for view in (a, b) for stride, _ in _byte_axes(view)]
    for row in {math.gcd(*pair) for pair in itertools.product(strides, repeat=2)} - {0}:
        (first, width), (other, other_width) = (_columns(view, row) for view in (a, b))
        if width <= (other - first) % row <= row - other_width:
            return True
    return False


def _byte_axes(view: View) -> list[tuple[int, int]]:
    axes = zip(view.strides, view.shape, strict=True)
    return [(abs(stride) * view.dtype.itemsize, extent) for stride, extent in axes if extent > 1]


def _columns(view: View, row: int) -> tuple[int, int]:
    """Where the view starts, and how wide it is once whole rows are taken out."""
    reach = sum((extent - 1) * stride for stride, extent in _byte_axes(view) if stride % row)
    return view.span[0], reach + view.dtype.itemsize


def _race(first: Site, second: Site, memory: str, lacking: str) -> Error:
    lines = (
        f"\n  {site.queue} queue: {spell_instruction(site.instruction)}" for site in (first, second)
    )
    return Error(f"Race on {memory}: {lacking} orders these two instructions.{''.join(lines)}")


def _stores_once(store: isa.Store, scope: Scope) -> bool:
    """Whether the boxes are distinct cells of one grid, on a view that has no byte twice."""
    view = store.out.view
    count = len(scope.instances[0])
    if not distinct_elements(view.shape, view.strides):
        return False
    starts = []
    axes = zip(scope.values(store.out.origin), scope.values(store.source.shape), strict=True)
    for start, extent in axes:
        if not isinstance(start, int):
            lines = np.sort(start)
            # No box reaches across a line at which another starts.
            if (lines.searchsorted(start + extent) != lines.searchsorted(start, "right")).any():
                return False
            starts.append(start)
    if not starts:
        return count == 1
    corners = np.array(starts)[:, np.lexsort(starts)]
    return bool((corners[:, 1:] != corners[:, :-1]).any(0).all())


def distinct_elements(shape: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 0
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride <= reach:
            return False
        reach += (extent - 1) * stride
    return True


def _check_tiles(trace: Trace) -> None:
    for site in (site for site in trace.work if site.written):
        _check_result(site)
    by_scope = defaultdict(list)
    for site in trace.work:
        by_scope[site.scope].append(site)
    table = np.concatenate([_NO_ACCESSES, *itertools.starmap(_accesses, by_scope.items())])
    table = table[np.argsort(table[:, 0], kind="stable")]
    row, other = _first_race(table, trace.queues, _clocks(trace), np.empty(len(table), np.int64))
    if row < 0:
        return
    site = trace.site_at(table[row, 0])
    memory = LOCAL_MEMORIES[table[row, 1] >> _MEMORY_BITS]
    raise _race(trace.site_at(other), site, memory, "no wait")


def _check_result(site: Site) -> None:
    """An instruction may work in place, but its result must not otherwise overlap an operand."""
    scope = site.scope
    *operands, out = site.uses
    clean = distinct_elements(scope.greatest_of(out.tile.shape), out.tile.strides)
    for operand in operands:
        if operand.hull.overlaps(out.hull) and operand.tile != out.tile:
            clean &= not np.any((operand.start < out.end) & (out.start < operand.end))
    if not clean:
        raise Error(f"The result overlaps itself or an operand: {spell_instruction(site.work)}")


def _accesses(scope: Scope, sites: Sequence[Site]) -> Array:
    """For each tile and iteration: (step, start, end, writes), over all cores."""
    firsts = scope.first_instances
    uses = [(site.position, use) for site in sites for use in site.uses]
    hulls = [(position, *_on_one_line(use.hull), use.writes) for position, use in uses]
    rows = np.array(hulls)[:, None].repeat(len(firsts), 1)
    rows[..., 0] += scope.instances[0][firsts]
    for number, (_, use) in enumerate(uses if len(firsts) > 1 else ()):
        if not isinstance(use.start, int):
            rows[number, :, 1] += np.minimum.reduceat(use.start, firsts) - use.hull.start
        if not isinstance(use.end, int):
            rows[number, :, 2] += np.maximum.reduceat(use.end, firsts) - use.hull.end
    return rows.reshape(-1, 4)


def _on_one_line(region: Region) -> tuple[int, int]:
    """Memories lie far apart on it, so that one comparison covers both."""
    base = LOCAL_MEMORIES.index(region.memory) << _MEMORY_BITS
    return base + region.start, base + region.end


def _clocks(trace: Trace) -> Array:
    """For each step, how many steps of each queue it follows, and whether it follows a barrier."""
    clocks = np.zeros((trace.length, _QUEUE_COUNT + 1), np.int64)
    latest = np.zeros((_QUEUE_COUNT, _QUEUE_COUNT + 1), np.int64)
    _set_clocks(clocks, latest, trace.queues, trace.awaited)
    return clocks


@compiled
def _set_clocks(clocks: Array, latest: Array, queues: Array, awaited: Array) -> None:
    for step in range(len(queues)):
        queue = queues[step]
        latest[queue, queue] = step + 1
        if awaited[step] == EARLIER_KERNELS:
            latest[queue, _QUEUE_COUNT] = 1
        for other in range(_QUEUE_COUNT + 1):
            if awaited[step] >= 0:
                latest[queue, other] = max(latest[queue, other], clocks[awaited[step], other])
            clocks[step, other] = latest[queue, other]


@compiled
def _first_race(accesses: Array, queues: Array, clocks: Array, live: Array) -> tuple[int, int]:
    """The first faulty row of (step, start, end, writes), and the step that it races with."""
    # `live` gets the latest access of each kind to each range: the queue orders the others.
    count = 0
    for row in range(len(accesses)):
        step, start, end, writes = accesses[row]
        slot = count
        for i in range(count):
            earlier, low, high, wrote = accesses[live[i]]
            if low >= end or start >= high:
                continue
            if (writes or wrote) and clocks[step, queues[earlier]] <= earlier:
                return row, earlier
            if low == start and high == end and wrote == writes and queues[earlier] == queues[step]:
                slot = i
        live[slot] = row
        count = max(count, slot + 1)
    return -1, -1
