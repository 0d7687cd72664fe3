"""Blocks a large product through gsram.

Each cluster fetches its own copy of what it multiplies, so DRAM can bound a product long before its
bytes do. A panel of rows that is first copied into gsram is read from DRAM once for the whole chip.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mlu_bridges.cross_layer.groups import Cut
from mlu_bridges.cross_layer.residents import Residents
from mlu_bridges.cross_layer.shared_axes import SharedAxis, cuttable_axes
from mlu_bridges.graph import Node, row_major
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Address, Launch
from mlu_bridges.tiling.search import Tiler
from mlu_sim.formula import IDENTITY
from mlu_sim.isa.index import ceil_div
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import dense_strides

_SIZES_TRIED = 5
_SIZES_TIMED = 3
_CLOSE = 1.1
_LEAST_GAIN = 8  # times what the copy adds, if every core had fetched the rows for itself


def staged(
    launch: Launch, turn: int, residents: Residents, nodes: dict[Name, Node], tiler: Tiler
) -> tuple[list[Launch], Sequence[Cut]] | None:
    """A copy and the product, and how to cut them. The copy's result is added to `nodes`."""
    kernel, chip, resident = launch.kernel, tiler.chip, residents.owners
    stage, *others = kernel.stages
    if others or not isinstance(stage, ir.MatMul) or launch.addresses[stage.x].memory in resident:
        return None
    x = kernel.operand[stage.x]
    rows = next((axis for axis in cuttable_axes(kernel) if axis in x.axes), None)
    x_bytes = x.tile_bytes(kernel.tile)
    if not isinstance(x, ir.Tensor) or rows is None:
        return None
    copy_cycles = x_bytes / chip.dram.streamed_per_cycle
    overhead = chip.dram.latency + 2 * chip.barrier_cycles
    if copy_cycles * (chip.cores - 1) <= _LEAST_GAIN * overhead:
        return None
    size, room = kernel.axis[rows].size, residents.room_at(turn)
    most_rows = sum(room) * size // x_bytes
    if not most_rows:
        return None
    on_chip = {name for name, own in launch.addresses.items() if own.memory in resident}

    def cycles(tile: int, measure: Callable[[ir.Kernel], float]) -> float:
        def chunk(count: int) -> float:
            product = measure(_variant(kernel, rows, count, {x.name, *on_chip}))
            return product + overhead

        whole, rest = divmod(size, tile)
        trips = 2 * room.evicted_by(x_bytes * tile // size) / chip.dram.streamed_per_cycle
        return float(whole * chunk(tile) + (chunk(rest) if rest else 0) + copy_cycles + trips)

    whole = _variant(kernel, rows, size, on_chip)
    best_case = tiler.estimated_cycles(_variant(kernel, rows, size, {x.name, *on_chip}))
    if best_case + copy_cycles >= tiler.estimated_cycles(whole):
        return None
    # The same sizes on any chip, so that one with more room has all the choices of one with less.
    sizes = {ceil_div(size, n << shift) for n in (1, 3) for shift in range(size.bit_length())}
    fitting = sorted(n for n in sizes if n <= most_rows)[-_SIZES_TRIED:]
    estimates = {tile: cycles(tile, tiler.estimated_cycles) for tile in fitting}
    best = sorted(fitting, key=estimates.__getitem__)[:_SIZES_TIMED]
    close = [tile for tile in best if estimates[tile] <= _CLOSE * estimates[best[0]]]
    tile = min(close, key=lambda tile: cycles(tile, tiler.timed_cycles))
    if cycles(tile, tiler.timed_cycles) >= tiler.timed_cycles(whole):
        return None
    residents.make_room(turn, x_bytes * tile // size)
    panel = Node("tensor", Name(f"panel{len(nodes)}"), x.dtype, x.shape, row_major(len(x.shape)))
    nodes[panel.name] = panel
    launches = _through(panel, x, launch)
    return launches, [Cut(SharedAxis(launches, rows, {panel.name: panel.size}), tile)]


def _variant(kernel: ir.Kernel, rows: Name, count: int, on_chip: set[Name]) -> ir.Kernel:
    def changed(tensor: ir.Tensor) -> ir.Tensor:
        sizes = zip(tensor.dims, tensor.shape, strict=True)
        shape = tuple(count if dim.axis == rows else size for dim, size in sizes)
        return replace(tensor, shape=shape, memory="gsram" if tensor.name in on_chip else "dram")

    axes = tuple(replace(axis, size=count) if axis.name == rows else axis for axis in kernel.axes)
    return replace(kernel, axes=axes, tensors=tuple(map(changed, kernel.tensors)))


def _through(panel: Node, x: ir.Tensor, launch: Launch) -> list[Launch]:
    kernel, address = launch.kernel, Address(panel.name, 0)
    dense = replace(x, strides=dense_strides(x.shape), constant=False)
    copied = replace(dense, name=Name("y"))
    axes = tuple(replace(kernel.axis[dim.axis], role="rows") for dim in x.dims)
    copy = ir.Kernel(axes, (x, copied), (), (ir.Map(copied.name, (x.name,), IDENTITY),))
    # The copy has DRAM to itself: filters that were loaded ahead would only hold it up.
    late = [replace(own, constant=False) for own in kernel.tensors]
    product = kernel.with_tensors([dense if own.name == x.name else own for own in late])
    addresses = {x.name: launch.addresses[x.name], copied.name: address}
    return [
        replace(launch, kernel=copy, addresses=addresses, useful_macs=None),
        replace(launch, kernel=product, addresses={**launch.addresses, x.name: address}),
    ]
