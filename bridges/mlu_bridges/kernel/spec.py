"""What makes a kernel legal, in any of its forms before the waits."""

from collections import Counter
from collections.abc import Sequence

from mlu_bridges.graph.spec import Clauses, first_broken
from mlu_bridges.kernel import ir
from mlu_sim.dtypes import INT32, INT64
from mlu_sim.formats import product_format
from mlu_sim.formula import Formula
from mlu_sim.isa.index import variables_of
from mlu_sim.isa.notation import Name


def fault_in(kernel: ir.Kernel) -> str | None:
    inputs = {tensor.name for tensor in kernel.tensors} - kernel.written
    fault = first_broken(_declarations(kernel))
    return fault or _fault_in_block(kernel.body, kernel, frozenset(), inputs)


def _declarations(kernel: ir.Kernel) -> Clauses:
    for name, count in Counter(item.name for item in kernel.declarations).items():
        yield count == 1, f"{name} must be declared once."
    for parameter in kernel.parameters:
        yield parameter.low <= parameter.high, f"{parameter.name} must have a range."
    for axis in kernel.axes:
        yield from _axis(axis, kernel)
    for operand in kernel.operand.values():
        yield operand.axes <= kernel.axis.keys(), f"{operand.name} must follow the kernel's axes."
        followed = [name for dim in operand.dims for name in dim.axes]
        yield len(followed) == len(operand.axes), f"{operand.name} must follow each axis once."
    for tensor in kernel.tensors:
        ranks = {len(tensor.dims), len(tensor.shape), len(tensor.strides)}
        yield len(ranks) == 1, f"{tensor.name} must have a size and a stride for each dim."
    for place, tensor in enumerate(kernel.tensors):
        if tensor.indices:
            indices = next((t for t in kernel.tensors[:place] if t.name == tensor.indices), None)
            is_inside = indices and indices.dtype in (INT32, INT64) and indices.axes <= tensor.axes
            yield is_inside, f"{tensor.name} must come after its indices, and follow their axes."


def _axis(axis: ir.Axis, kernel: ir.Kernel) -> Clauses:
    yield 1 <= axis.extent <= axis.size, f"A tile of {axis.name} must fit in it."
    yield axis.role != "whole" or axis.tiles == 1, f"{axis.name} must not be cut."
    if axis.listed:
        is_outermost = kernel.axes_with("rows")[:1] == [axis]
        yield is_outermost and kernel.within, f"{axis.name} must be outermost, and have rows."
        yield axis.tiles == axis.size > 1, f"{axis.name} must have several items, each a tile."
    if axis.start is not None:
        edges = variables_of(axis.start) | variables_of(axis.stop or 0)
        yield axis.stop is not None, f"{axis.name} must have a stop, to start late."
        is_parted = any(other.in_parts for other in kernel.axes)
        yield (
            is_parted or edges <= kernel.axis.keys(),
            f"The edges of {axis.name} must follow axes.",
        )
    if axis.stop is not None:
        known = {parameter.name for parameter in kernel.parameters}
        known |= {other.name for other in kernel.axes if other.role != "sum"}
        yield variables_of(axis.stop) <= known, f"The stop of {axis.name} must be known before it."
        yield kernel.axes_with("sum") == [axis], f"{axis.name} must be the only sum, to stop early."


def _fault_in_block(
    body: Sequence[ir.Statement], kernel: ir.Kernel, entered: frozenset[Name], defined: set[Name]
) -> str | None:
    for statement in body:
        if isinstance(statement, ir.Loop):
            inside = entered.union(statement.axes)
            fault = first_broken(_loop(statement, kernel, entered))
            fault = fault or _fault_in_block(statement.body, kernel, inside, defined)
        elif isinstance(statement, ir.Stage):
            fault = _fault_in_stage(statement, kernel, entered, defined)
            defined.add(statement.out)
        else:
            fault = "A kernel must have no waits."
        if fault:
            return fault
    return None


def _fault_in_stage(
    stage: ir.Stage, kernel: ir.Kernel, entered: frozenset[Name], defined: set[Name]
) -> str | None:
    for name in stage.reads:
        if name not in defined:
            return f"{name} must be declared, and written before it is read."
    if stage.out not in kernel.operand:
        return f"{stage.out} must be declared."
    for name in kernel.axes_stepped_by(stage):
        if name not in entered and kernel.axis[name].tiles > 1:
            return f"{stage.out} must be computed inside a loop over {name}."
    fault = first_broken(_stage(stage, kernel))
    return fault and f"In the stage of {stage.out}: {fault}"


def _loop(loop: ir.Loop, kernel: ir.Kernel, entered: frozenset[Name]) -> Clauses:
    fresh = set(loop.axes) <= kernel.axis.keys() - entered
    yield fresh, f"The loop {loop.name} must be over axes that no outer one has."
    summed = any(kernel.axis[name].role == "sum" for name in loop.axes)
    yield loop.cores == 1 or not summed, f"The steps of the sum {loop.name} must be on one core."
    tiles = kernel.tiles(loop)
    stop = tiles if loop.stop is None else loop.stop
    yield 0 <= loop.first < stop <= tiles, f"The loop {loop.name} must have tiles."


def _stage(stage: ir.Stage, kernel: ir.Kernel) -> Clauses:
    out = kernel.operand[stage.out]
    yield not (isinstance(out, ir.Tensor) and out.constant), "A constant must not be written."
    within = stage.reads
    match stage:
        case ir.Copy(source=source):
            own = kernel.operand[source]
            yield (own.dtype, own.dims) == (out.dtype, out.dims), "A copy must keep type and dims."
        case ir.Exchange():
            yield kernel.exchanges, "An exchange must have a kernel of its own."
            within = ()
        case ir.Map(inputs=inputs, function=Formula(arity=arity)):
            yield arity == len(inputs), "The formula must take the inputs."
        case ir.Gather(source=source, indices=indices):
            yield isinstance(kernel.operand[source], ir.Tensor), "The source must be a tensor."
            yield kernel.operand[indices].dtype in (INT32, INT64), "The indices must be integers."
        case ir.Accumulating(epilogue=epilogue, extras=extras, partial=partial):
            yield epilogue.arity == 1 + len(extras), "The epilogue must take the sums and extras."
            within = (*extras, *filter(None, [partial]))
    if isinstance(stage, ir.Product):
        yield from _product(stage, kernel)
    for name in within:
        yield kernel.operand[name].axes <= out.axes, "Only a sum may drop an axis."


def _product(stage: ir.Product, kernel: ir.Kernel) -> Clauses:
    out, x, w = (kernel.operand[name] for name in (stage.out, stage.x, stage.w))
    yield product_format(x.dtype, w.dtype), "The matrix unit must have a format for the operands."
    yield {stage.columns, stage.depth} <= kernel.axis.keys(), "Its axes must be declared."
    yield not kernel.follows(stage.x, [stage.columns]), "x must not follow the columns."
    yield stage.depth not in out.axes, "The result must not follow the depth."
    windows = {dim.axis for dim in x.dims if dim.tap}
    pixels = set(stage.pixels) if isinstance(stage, ir.Conv) else set()
    yield windows == pixels, "x must have a window along each axis of pixels, and no other."
