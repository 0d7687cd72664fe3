"""Finds the products whose first tile of weights should load during an earlier kernel.

Only two kernels are in flight. So a product behind a short kernel, such as a norm, cannot start to
load until the kernel before that has finished, and then waits for its first tile.
"""

from collections.abc import Sequence

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.lowering.first_tile import FirstTile
from mlu_bridges.lowering.layout import held_buffer
from mlu_bridges.tiling.search import Tiler
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import SRAM


def first_tiles(
    untiled: Sequence[Launch], tiled: Sequence[Launch], tiler: Tiler
) -> list[FirstTile]:
    """The load passes as many kernels as take less time than it does."""
    found = []
    for holder, launch in enumerate(tiled):
        weights = _weights(launch)
        if weights is None:
            continue
        size = launch.kernel.operand[weights].tile_bytes(launch.kernel.tile) * launch.kernel.cores
        allowed = size / tiler.chip.dram.streamed_per_cycle
        loader = holder
        while loader > 1 and _can_load_for(untiled[loader - 1], launch):
            allowed -= tiler.estimated_cycles(untiled[loader - 1].kernel)
            if allowed < 0:
                break
            loader -= 1
        if loader < holder or (holder and _waits_behind_its_barrier(launch.kernel, weights)):
            found.append(FirstTile(loader, holder, weights))
    return found


def _waits_behind_its_barrier(kernel: ir.Kernel, weights: Name) -> bool:
    """Whether scales of the rows are loaded ahead of its loops, which holds the weights up too."""
    outside = {own.out: own.source for own in kernel.body if isinstance(own, ir.Copy)}
    computed = {tensor.name for tensor in kernel.tensors if not tensor.constant} - kernel.factors
    return weights not in outside and not computed.isdisjoint(outside.values())


def _can_load_for(launch: Launch, holder: Launch) -> bool:
    return launch.nest == holder.nest and not (launch.kernel.products or launch.kernel.exchanges)


def _weights(launch: Launch) -> Name | None:
    """The largest buffer of a core that is filled straight from a constant factor."""
    kernel = launch.kernel
    if launch.repeats or launch.loads_late or not kernel.is_settled or held_buffer(kernel):
        return None
    constants = {tensor.name for tensor in kernel.tensors if tensor.constant and tensor.dims}
    copies = (stage for stage in kernel.stages if isinstance(stage, ir.Copy))
    filled = {
        copy.out for copy in copies if copy.source in constants and copy.out in kernel.factors
    }
    buffers = (
        buffer for buffer in kernel.buffers if buffer.name in filled and buffer.memory != SRAM
    )
    largest = max(buffers, key=lambda buffer: buffer.tile_bytes(kernel.tile), default=None)
    return largest.name if largest else None
