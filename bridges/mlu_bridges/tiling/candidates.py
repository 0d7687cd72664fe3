"""The tilings that a kernel could have on a chip."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlu_bridges.kernel import ir
from mlu_bridges.lowering.buffer import memory_for
from mlu_bridges.lowering.layout import alignment, capacity
from mlu_bridges.lowering.pipeline import BANKS
from mlu_bridges.tiling.tile import SIDES, Grid, Side, running_sums
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array, Shape
from mlu_sim.isa.index import Ints, ceil_div, round_up
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import NRAM, SRAM, WRAM

CUT_ROLES: tuple[ir.Role, ...] = ("rows", "columns", "sum")
_CUTS_OF_A_SUM = 4  # the coarsest that fit
_VECTOR_GRANULE = 16
_HEIGHTS = (4, 8, 16, 32, 64)
_LONG_ROW = 64
_SHORTEST_ROW = 16


@dataclass(frozen=True)
class Tiles:
    """The candidates for a kernel."""

    extents: dict[Name, Array]  # along each axis, with an entry for each
    count: int

    def where(self, is_kept: Array) -> "Tiles":
        kept = {name: extents[is_kept] for name, extents in self.extents.items()}
        return Tiles(kept, int(is_kept.sum()))


class Grids(NamedTuple):
    """The candidates for a kernel's grid: each deal of the cores, with each loop outside."""

    outers: Sequence[Side]
    deals: Sequence[Grid]

    @property
    def size(self) -> int:
        return len(self.outers) * len(self.deals)

    def numbered(self, number: int) -> Grid:
        outer, deal = divmod(number, len(self.deals))
        return self.deals[deal]._replace(outer=self.outers[outer])


def granules(kernel: ir.Kernel, chip: Chip) -> dict[Name, int]:
    """Tiles are multiples of these, unless memory is too tight."""
    found: dict[Name, int] = {}
    for stage in kernel.stages:
        if isinstance(stage, ir.Product):
            found |= {
                stage.columns: chip.matrix.cols,
                stage.depth: depth_granule(stage, kernel, chip),
            }
        if isinstance(stage, ir.Conv) and kernel.axis[stage.depth].size == 1:
            found[stage.groups] = _VECTOR_GRANULE
    taps = {dim.tap for tensor in kernel.tensors for dim in tensor.dims}
    innermost = [axis.name for axis in kernel.axes if axis.name not in taps and axis.size > 1][-1:]
    return found or dict.fromkeys(innermost, _VECTOR_GRANULE)


def depth_granule(stage: ir.Product, kernel: ir.Kernel, chip: Chip) -> int:
    """How many positions along its depth fill the array."""
    summed = kernel.operand[stage.x].axes - kernel.operand[stage.out].axes - {stage.depth}
    block = math.prod(own.size for own in kernel.axes_with("whole") if own.name in summed)
    terms = chip.matrix.rows * (chip.matrix.sparse_speedup if stage.w_places else 1)
    return int(ceil_div(int(terms), block))


@functools.lru_cache(maxsize=1024)
def _cuts(axis: ir.Axis, granule: int, cores: int, fine: bool) -> Sequence[int]:
    """Tile sizes that divide an axis evenly, from the whole axis down."""
    counts = doublings = [1 << i for i in range(axis.size.bit_length() + 1)]
    if axis.role != "sum":
        counts = [*range(1, 9), 14, *(n * d for n in (1, 3, 7, cores) for d in doublings)]
    sizes = {ceil_div(axis.size, count) for count in counts}
    coarse = {min(round_up(size, granule), axis.size) for size in sizes}
    return sorted(coarse | sizes if fine else coarse, reverse=True)


def _ladder(
    axes: Sequence[ir.Axis], grains: Mapping[Name, int], chip: Chip, fine: bool
) -> list[Shape]:
    """Tiles that cut one axis, take the inner ones whole and the outer ones one at a time."""
    sizes = [axis.size for axis in axes]
    # Each listed item is a tile, and its rows go to the cores of one cluster or of a few.
    is_listed = any(axis.listed for axis in axes)
    rungs = [] if is_listed else [tuple(sizes)]
    cores = chip.cores_per_cluster if is_listed else chip.cores
    for i, axis in enumerate(axes):
        granule = grains.get(axis.name, 1)
        cuts = [1] if axis.listed else _cuts(axis, granule, cores, fine)
        rungs += [(*[1] * i, cut, *sizes[i + 1 :]) for cut in cuts]
        if granule > 1 and axis.size > 1 and not fine:
            break
    return list(dict.fromkeys(rungs))


def pinned_extents(axes: Sequence[ir.Axis], size: int) -> Shape:
    """The inner axes are taken whole, for as long as a tile of that size has room."""
    extents: list[int] = []
    for axis in reversed(axes):
        most = 1 if axis.listed or axis.in_parts else axis.size
        extents.append(min(max(size // math.prod(extents), 1), most))
    return tuple(reversed(extents))


def _thick_axes(kernel: ir.Kernel) -> set[Name]:
    """One at a time would be slow along these: windows overlap, or a tensor's neighbours part."""
    found = set()
    for tensor in kernel.tensors:
        found |= {dim.axis for dim in tensor.dims if dim.tap and kernel.axis[dim.tap].size > 1}
        dense = (
            dim for dim, stride in zip(tensor.dims, tensor.strides, strict=True) if stride == 1
        )
        found |= {dim.axis for dim in dense}
    return found


def _blocks(
    axes: Sequence[ir.Axis], kernel: ir.Kernel, grains: Mapping[Name, int], chip: Chip
) -> list[Shape]:
    """Tiles that cut two axes: one that should be thick, and a long one inside it."""
    blocks: list[Shape] = []
    thick = _thick_axes(kernel)
    for i, axis in enumerate(axes):
        inner = axes[i + 1 :]
        if axis.name in thick and math.prod(own.size for own in inner) > _LONG_ROW:
            heights = {ceil_div(axis.size, ceil_div(axis.size, most)) for most in _HEIGHTS}
            heights |= {most for most in _HEIGHTS[-2:] if most < axis.size}  # whole granules
            rows = _ladder(inner, grains, chip, fine=False)[1:]
            rows = [row for row in rows if math.prod(row) >= _SHORTEST_ROW]
            blocks += [(*[1] * i, height, *row) for height in sorted(heights) for row in rows]
    return blocks


def _half_columns(axes: Sequence[ir.Axis], kernel: ir.Kernel, chip: Chip) -> list[Shape]:
    """Those of a narrower array, if whole ones leave cores idle or a filter outgrows WRAM."""
    stage, half = kernel.stages[-1], chip.matrix.cols // 2
    if not isinstance(stage, ir.Product) or not 0 < half < kernel.axis[stage.columns].size:
        return []
    is_worth_it = any(tensor.panel == half for tensor in kernel.tensors)
    if isinstance(stage, ir.Conv):
        tile = {axis.name: 1 for axis in axes} | {stage.columns: chip.matrix.cols}
        filter_bytes = BANKS * kernel.operand[stage.w].tile_bytes({**kernel.tile, **tile})
        rows, columns = (math.prod(own.size for own in kernel.axes_with(side)) for side in SIDES)
        has_more = kernel.axis[stage.columns].size > chip.matrix.cols
        is_sparse = has_more and leaves_cores_idle(rows, columns, chip)
        is_worth_it = is_sparse or filter_bytes > chip.wram_bytes
    halved = tuple(half if axis.name == stage.columns else 1 for axis in axes)
    return [halved] if is_worth_it else []


def blocks_of_results(rows: int, columns: int, chip: Chip) -> int:
    """How many of the array's size a product has."""
    return int(ceil_div(rows, chip.matrix.rows) * ceil_div(columns, chip.matrix.cols))


def leaves_cores_idle(rows: int, columns: int, chip: Chip) -> bool:
    return blocks_of_results(rows, columns, chip) < chip.cores


class Footprint:
    """The room that tiles take in a core's memories."""

    def __init__(
        self, kernel: ir.Kernel, chip: Chip, tile: Mapping[Name, Ints], sum_is_cut: Ints
    ) -> None:
        granule = alignment(chip)

        def size(operand: ir.Operand) -> Ints:
            return round_up(operand.tile_bytes(tile), granule)

        self._room: dict[str, Ints] = capacity(chip)
        for buffer in kernel.buffers:
            self._room[buffer.memory] = self._room[buffer.memory] - size(buffer)
        if sums := running_sums(kernel):
            self._room[NRAM] = self._room[NRAM] - sum_is_cut * size(sums)
        self._tiles = [
            (own.name, memory_for(own, kernel), size(own)) for own in kernel.tiled_tensors
        ]

    def left(self, banks: Mapping[Name, Ints], shared: Mapping[Name, Ints] = {}) -> dict[str, Ints]:
        """With so many banks for each tensor. A `shared` one takes as much of the SRAM."""
        room = dict(self._room)
        for name, memory, size in self._tiles:
            taken = banks[name] * size
            room[memory] = room[memory] - taken
            if name in shared:
                room[SRAM] = room[SRAM] - shared[name] * taken
        return room

    def fits(self, banks: Mapping[Name, Ints], shared: Mapping[Name, Ints] = {}) -> Ints:
        room = self.left(banks, shared)
        return (room[NRAM] >= 0) & (room[WRAM] >= 0) & (room[SRAM] >= 0)


def fewest_banks(kernel: ir.Kernel, sum_is_cut: Array) -> dict[Name, Ints]:
    summed = [axis.name for axis in kernel.axes_with("sum")]
    return {own.name: 1 + sum_is_cut * kernel.follows(own.name, summed) for own in kernel.tensors}


def rules_for(kernel: ir.Kernel, tile: Mapping[Name, Ints]) -> Iterator[tuple[Ints, str]]:
    """Those that a user's tiles may break too: whether each holds, and what to say if not."""
    for tensor in (tensor for tensor in kernel.tensors if tensor.panel):
        yield (
            tile[tensor.dims[-1].axis] % tensor.panel == 0,
            f"Its weights are in panels, so columns has to be a multiple of {tensor.panel}.",
        )
    for most in filter(None, (product.most_terms for product in kernel.products)):
        terms = math.prod(tile[axis.name] for axis in kernel.axes_with("sum"))
        yield terms <= most, f"A sum of over {most:,} terms could overflow."


def fitting_tiles(kernel: ir.Kernel, chip: Chip, fine: bool) -> Tiles:
    """The tiles that may fit in NRAM and WRAM. `fine` ones ignore the granules."""
    # The candidates form a cube, with a side for each role.
    tile: dict[Name, Ints] = dict(kernel.tile)
    grains, pin = granules(kernel, chip), dict(kernel.pin)
    sides = []
    for side, role in enumerate(CUT_ROLES):
        axes = kernel.axes_with(role)
        rungs = _ladder(axes, grains, chip, fine)
        if role == "rows":
            rungs += _blocks(axes, kernel, grains, chip)
        if role == "columns":
            rungs += _half_columns(axes, kernel, chip)
        if role in pin:
            rungs = [pinned_extents(axes, pin[role])]
        sides.append(len(rungs))
        edge = [-1 if other == side else 1 for other in range(len(CUT_ROLES))]
        for axis, extents in zip(axes, np.array(rungs).T, strict=True):
            tile[axis.name] = extents.reshape(edge)
    whole_sum = tuple(axis.size for axis in kernel.axes_with("sum"))
    sum_is_cut = np.array([rung != whole_sum for rung in rungs])
    footprint, banks = Footprint(kernel, chip, tile, sum_is_cut), fewest_banks(kernel, sum_is_cut)
    fits = np.full(sides, footprint.fits(banks))
    surely_fits = footprint.fits(dict.fromkeys(banks, BANKS))
    for holds, _ in rules_for(kernel, tile):
        fits &= holds
    for axis in (axis for axis in kernel.axes if axis.in_parts):
        fits &= tile[axis.name] == 1
        for own in kernel.axes_with("sum"):  # a tile beyond its part would be no cut at all
            fits &= tile[own.name] < 2 * ceil_div(own.size, axis.size)
    fits &= (fits & surely_fits).cumsum(-1) <= _CUTS_OF_A_SUM
    return Tiles({name: np.full(sides, own) for name, own in tile.items()}, fits.size).where(fits)


def grids_for(kernel: ir.Kernel, chip: Chip) -> Grids:
    size = chip.cores_per_cluster
    if not kernel.axes_with("columns"):
        rows = [axis.name for axis in kernel.axes_with("rows")]
        has_one_filter = any(not kernel.follows(own.w, rows) for own in kernel.products)
        sharers = sorted({1, size if has_one_filter else 1})
        return Grids(["columns"], [Grid(chip.cores, 1, sharers=own) for own in sharers])
    by_cluster = _splits(chip.clusters)
    by_core = _splits(chip.cores)
    if chip.compiler.whole_items:  # clusters differ only in their rows
        by_core = [(chip.clusters * rows, columns) for rows, columns in _splits(size)]
        by_cluster = [(chip.clusters, 1)]
    deals = [Grid(rows, columns) for rows, columns in by_core]
    if size > 1:
        deals += [Grid(a * size, b, fast="rows", sharers=size) for a, b in by_cluster]
        deals += [Grid(a, b * size, fast="columns", sharers=size) for a, b in by_cluster]
    return Grids(SIDES, deals)


@functools.cache
def _splits(total: int) -> list[tuple[int, int]]:
    """Pairs whose product is at most `total`, and of which neither could be larger."""
    return sorted({(total // b, b) for b in (total // a for a in range(1, total + 1))})
