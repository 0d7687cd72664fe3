"""The cycles for which one step of a kernel holds the compute queue."""

import math
from collections.abc import Iterable, Mapping

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.templates import formula_of
from mlu_sim.chip import Chip
from mlu_sim.formats import Format, product_format
from mlu_sim.isa.index import Ints, larger
from mlu_sim.isa.notation import Name
from mlu_sim.timing import costs


def stage_cycles(stage: ir.Stage, kernel: ir.Kernel, tile: Mapping[Name, Ints], chip: Chip) -> Ints:
    match stage:
        case ir.Product():
            return chip.issue_cycles + _product_cycles(stage, kernel, tile, chip)
        case ir.Map(out) if kernel.operand[out].memory == "wram":
            elements = math.prod(kernel.operand[out].extents(tile))
            return chip.issue_cycles + costs.cycles_at(elements, chip.matrix.widened_per_cycle)
        case ir.Map(out, inputs):
            passes = max(formula_of(stage, kernel).passes, 1)
        case ir.Reduce(out, inputs):
            passes = stage.formula.passes + 1
        case _:
            return 0
    elements = math.prod(tile[name] for name in kernel.axes_of(out, *inputs))
    return chip.issue_cycles + costs.vector_cycles(chip, elements, passes)


def work_cycles(kernel: ir.Kernel, chip: Chip) -> float:
    """Of a kernel that is not tiled yet, if all cores share its arithmetic evenly."""
    return float(
        sum(stage_cycles(own, kernel, kernel.tile, chip) for own in kernel.stages) / chip.cores
    )


def gemm_of(stage: ir.Product, kernel: ir.Kernel, tile: Mapping[Name, Ints]) -> costs.Gemm:
    def size(axes: Iterable[Name]) -> Ints:
        return math.prod(tile[name] for name in axes)

    out = kernel.operand[stage.out].axes
    x, w = kernel.operand[stage.x].axes, kernel.operand[stage.w].axes
    filters = size(out & w - {stage.columns})
    gemm = costs.Gemm(
        m=size(out - w), n=tile[stage.columns], k=size(x - out), is_sparse=bool(stage.w_places)
    )
    return (
        gemm._replace(groups=filters)
        if isinstance(stage, ir.Conv)
        else gemm._replace(count=filters)
    )


def format_of(stage: ir.Product, kernel: ir.Kernel) -> Format:
    number_format = product_format(kernel.operand[stage.x].dtype, kernel.operand[stage.w].dtype)
    assert number_format
    return number_format


def _product_cycles(
    stage: ir.Product, kernel: ir.Kernel, tile: Mapping[Name, Ints], chip: Chip
) -> Ints:
    gemm = gemm_of(stage, kernel, tile)
    spilled = costs.vector_cycles(chip, gemm.outputs, costs.spilled_passes(chip, stage.epilogue))
    return larger(costs.matrix_cycles(chip, format_of(stage, kernel), gemm), spilled)


def macs_of(kernel: ir.Kernel) -> int:
    """Of a kernel that is not tiled yet."""
    gemms = (gemm_of(stage, kernel, kernel.tile) for stage in kernel.products)
    return sum(gemm.macs for gemm in gemms)
