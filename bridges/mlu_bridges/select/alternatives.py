"""Other kernels for the same product, for when the array and the cores would be mostly idle."""

import math
from dataclasses import replace

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.dims import Dim
from mlu_bridges.kernel.launch import Address, Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.tiling.candidates import blocks_of_results, depth_granule
from mlu_bridges.tiling.stage_costs import format_of, gemm_of, macs_of, stage_cycles
from mlu_bridges.tiling.tile import SIDES, type_of_sums
from mlu_sim.chip import Chip
from mlu_sim.formula import IDENTITY, Formula
from mlu_sim.isa.index import ceil_div
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import dense_strides
from mlu_sim.timing import costs

_WORTH_A_SEARCH = 0.75  # of the cycles, by a rough count
_LEAST_GAIN = 1000  # cycles; a product that is over sooner is not worth one
_MOSTLY_EMPTY = 0.25  # of the array's cells in use
PARTS = Name("part")


def traffic_cycles(kernel: ir.Kernel, chip: Chip) -> float:
    """For its constants, which have to come from DRAM however it is computed."""
    constants = (tensor.tile_bytes(kernel.tile) for tensor in kernel.tensors if tensor.constant)
    return float(sum(constants) / chip.dram.streamed_per_cycle)


def on_the_vector_unit(launch: Launch, chip: Chip) -> Launch | None:
    """None unless that could be faster. It is never beyond the array's peak."""
    kernel = launch.kernel
    stage, *others = kernel.stages
    if others or not isinstance(stage, ir.Product) or stage.most_terms or stage.is_packed:
        return None
    if costs.array_share(chip, gemm_of(stage, kernel, kernel.tile)) > _MOSTLY_EMPTY:
        return None
    x_zero, w_zero = stage.x_zero, stage.w_zero
    if isinstance(x_zero, Name) or isinstance(w_zero, Name) or any(t.panel for t in kernel.tensors):
        return None
    formula = Formula.of(
        lambda x, w: (x - x_zero if x_zero else x) * (w - w_zero if w_zero else w), 2
    )
    reduce = ir.Reduce(
        stage.out, (stage.x, stage.w), "add", formula, epilogue=stage.epilogue, extras=stage.extras
    )
    axes = tuple(
        replace(axis, role="rows") if axis.role == "columns" else axis for axis in kernel.axes
    )
    vector = replace(kernel, axes=axes, body=(reduce,))
    ours, theirs = (
        stage_cycles(reduce, vector, kernel.tile, chip),
        stage_cycles(stage, kernel, kernel.tile, chip),
    )
    macs = macs_of(kernel)
    at_peak = macs * chip.cores / chip.peak_macs_per_cycle[format_of(stage, kernel).name]
    matters = theirs / chip.cores > max(_LEAST_GAIN, traffic_cycles(kernel, chip))
    same_sums = type_of_sums(reduce, vector) == type_of_sums(stage, kernel)
    if not (matters and same_sums and at_peak <= ours < _WORTH_A_SEARCH * theirs):
        return None
    useful = macs if launch.useful_macs is None else launch.useful_macs
    return replace(launch, kernel=vector, useful_macs=useful)


def in_parts(launch: Launch, placement: Placement, chip: Chip) -> list[Launch] | None:
    """A kernel of partial sums and one that adds them, if the results leave cores idle."""
    kernel = launch.kernel
    stage, summed = kernel.stages[-1], [axis for axis in kernel.axes_with("sum") if axis.size > 1]
    has_windows = not all(dim.is_plain for tensor in kernel.tensors for dim in tensor.dims)
    if has_windows or len(summed) != 1 or (isinstance(stage, ir.Product) and stage.most_terms):
        return None
    count = _parts(kernel, summed[0], chip)
    if count == 1:
        return None
    assert isinstance(stage, ir.Accumulating)
    dtype, y = type_of_sums(stage, kernel), kernel.operand[stage.out]
    assert isinstance(y, ir.Tensor)
    shape = (count, *y.shape)
    partials = ir.Tensor(
        Name("partials"), dtype, (Dim(PARTS), *y.dims), shape, dense_strides(shape)
    )
    address = {partials.name: Address(placement.scratch(dtype, shape).memory, 0)}
    late = {stage.out, *stage.extras}

    def with_tensors(body: ir.Kernel, names: set[Name]) -> Launch:
        addresses = {name: launch.addresses[name] for name in launch.addresses if name in names}
        return replace(launch, kernel=body, addresses=addresses | address)

    first = _parted(kernel, summed[0], count)
    first = replace(
        first,
        tensors=(*(tensor for tensor in first.tensors if tensor.name not in late), partials),
        body=(*kernel.stages[:-1], replace(stage, out=partials.name, epilogue=IDENTITY, extras=())),
    )
    kept = (replace(axis, role="rows") for axis in kernel.axes if axis.name in y.axes)
    total = ir.Reduce(
        stage.out, (partials.name,), "add", epilogue=stage.epilogue, extras=stage.extras
    )
    second = ir.Kernel(
        (ir.Axis(PARTS, count, "sum"), *kept),
        (partials, *(tensor for tensor in kernel.tensors if tensor.name in late)),
        buffers=(),
        body=(total,),
    )
    early = set(launch.addresses) - late
    return [with_tensors(first, early), replace(with_tensors(second, late), useful_macs=None)]


def _parts(kernel: ir.Kernel, summed: ir.Axis, chip: Chip) -> int:
    """As many as give each core one, or 1 if that could not pay for another kernel."""
    rows, columns = (math.prod(axis.size for axis in kernel.axes_with(side)) for side in SIDES)
    busy = blocks_of_results(rows, columns, chip)
    last = kernel.stages[-1]
    granule = (
        depth_granule(last, kernel, chip) if isinstance(last, ir.Product) else chip.matrix.rows
    )
    most = min(chip.cores // busy, summed.size // (2 * granule))
    if most < 2:
        return 1
    work = sum(stage_cycles(stage, kernel, kernel.tile, chip) for stage in kernel.stages)
    largest = max(tensor.tile_bytes(kernel.tile) for tensor in kernel.tensors)
    alone = max(work, largest / chip.port.bytes_per_cycle) / busy
    counts = [count for count in range(1, most + 1) if summed.size % count == 0]
    count = min(counts, key=lambda n: (ceil_div(summed.size // n, granule), n))
    parted = max(alone / count, traffic_cycles(kernel, chip)) + costs.launch_cycles(chip)
    return count if parted < alone else 1


def _parted(kernel: ir.Kernel, summed: ir.Axis, count: int) -> ir.Kernel:
    """With the sum as two axes, of which the outer is dealt to the cores."""
    length = summed.size // count

    def tensor_in_parts(tensor: ir.Tensor) -> ir.Tensor:
        if summed.name not in tensor.axes:
            return tensor
        at = tensor.dims.index(Dim(summed.name))
        return replace(
            tensor,
            dims=(*tensor.dims[:at], Dim(PARTS), *tensor.dims[at:]),
            shape=(*tensor.shape[:at], count, length, *tensor.shape[at + 1 :]),
            strides=(*tensor.strides[:at], tensor.strides[at] * length, *tensor.strides[at:]),
        )

    def buffer_in_parts(buffer: ir.Buffer) -> ir.Buffer:
        return (
            replace(buffer, dims=(Dim(PARTS), *buffer.dims))
            if summed.name in buffer.axes
            else buffer
        )

    axes = (replace(axis, size=length) if axis is summed else axis for axis in kernel.axes)
    return replace(
        kernel,
        axes=(ir.Axis(PARTS, count, "rows"), *axes),
        tensors=tuple(map(tensor_in_parts, kernel.tensors)),
        buffers=tuple(map(buffer_in_parts, kernel.buffers)),
    )
