"""A product without what is too small to decide its tiling, so that similar ones share a search."""

import math
from dataclasses import replace

from mlu_bridges.kernel import ir
from mlu_bridges.lowering.pipeline import BANKS
from mlu_bridges.tiling.candidates import Footprint
from mlu_bridges.tiling.stage_costs import work_cycles
from mlu_bridges.tiling.tile import Tiling
from mlu_sim.chip import Chip
from mlu_sim.formula import IDENTITY, Formula
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import NRAM
from mlu_sim.timing import costs

SHORTEST_TRUSTED = 4000  # cycles; in a shorter kernel, the order of a few copies decides
_SMALL = 1 / 16  # of the kernel's least cycles


def skeleton_of(template: ir.Kernel, chip: Chip) -> ir.Kernel:
    """Without an epilogue that costs nothing, and without the small tensors that only it reads."""
    *before, product = template.stages
    if not isinstance(product, ir.Product) or costs.spilled_passes(chip, product.epilogue):
        return template
    dropped = _small_extras(template, product, chip)
    extras = tuple(name for name in product.extras if name not in dropped)
    bare = replace(product, epilogue=Formula(1 + len(extras), IDENTITY.steps), extras=extras)
    tensors = tuple(tensor for tensor in template.tensors if tensor.name not in dropped)
    return replace(template, tensors=tensors, body=(*before, bare))


def _small_extras(template: ir.Kernel, product: ir.Product, chip: Chip) -> set[Name]:
    copying = {tensor.name: _least_copy_cycles(tensor, chip) for tensor in template.tensors}
    least = max(work_cycles(template, chip), *copying.values())
    if least < SHORTEST_TRUSTED or not template.is_settled:
        return set()
    needed = {name for stage in template.stages[:-1] for name in (stage.out, *stage.reads)}
    needed.update(product.operands, filter(None, (tensor.indices for tensor in template.tensors)))
    small = {name for name, cycles in copying.items() if cycles <= _SMALL * least}
    return small.intersection(product.extras) - needed


def _least_copy_cycles(tensor: ir.Tensor, chip: Chip) -> float:
    size = 0 if tensor.held else math.prod(tensor.shape) * tensor.dtype.itemsize
    ports = chip.cores * chip.port.bytes_per_cycle
    return size / min(costs.channel_bandwidth(chip, tensor.memory), ports)


def has_room_for_all(template: ir.Kernel, tiling: Tiling, chip: Chip) -> bool:
    """With a tiling of its skeleton. What that lacks lies in NRAM."""
    sum_is_cut = any(tiling.tile[axis.name] < axis.size for axis in template.axes_with("sum"))
    banks = {own.name: 1 if own.name in tiling.single else BANKS for own in template.tensors}
    return bool(Footprint(template, chip, tiling.tile, sum_is_cut).left(banks)[NRAM] >= 0)
