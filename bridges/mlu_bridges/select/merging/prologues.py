"""A kernel of the vector unit, such as a norm, as the first stages of the kernel that reads it.

Its arithmetic then runs beside that kernel's copies, and its result is not loaded again.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.collapse import collapse
from mlu_bridges.kernel.dims import Dim
from mlu_bridges.kernel.launch import Launch
from mlu_sim.isa.notation import Name

Operand = TypeVar("Operand", ir.Tensor, ir.Buffer)


class _Part(NamedTuple):
    """An axis of the reader, as a part of one of the writer."""

    axis: Name
    size: int
    step: int  # along the writer's axis


_Parts: TypeAlias = Mapping[Name, list[_Part]]  # by the writer's axis, the outermost first


def with_prologue(writer: Launch, reader: Launch, is_stored: bool) -> Launch | None:
    """Only the axes of the writer's rows stay free to be cut, so nothing is computed twice."""
    kernel = reader.kernel
    if not (_is_plain_vector_work(writer.kernel) and _could_take_stages(kernel)):
        return None
    before = collapse(writer.kernel)
    result, *others = (own for own in before.tensors if own.name in before.written)
    read = reader.only_tensor_at(writer.addresses[result.name])
    if others or read is None or not _is_plain_operand(read, kernel):
        return None
    parts = _parts_of(result, read)
    if parts is None or parts.keys() != before.axis.keys():
        return None
    free = {part.axis for axis in before.axes_with("rows") for part in parts[axis.name]}
    free -= {axis.name for axis in kernel.axes_with("sum")}
    names = {name: Name(f"{read.name}_{name}") for name in before.operand}
    names[result.name] = read.name
    loaded = [own for own in before.tensors if own is not result]
    both = ir.Kernel(
        axes=tuple(own if own.name in free else replace(own, role="whole") for own in kernel.axes),
        tensors=(
            *(_on_parts(own, names[own.name], parts) for own in loaded),
            *(own for own in kernel.tensors if is_stored or own is not read),
        ),
        buffers=(
            *(_on_parts(own, names[own.name], parts) for own in before.buffers),
            *([] if is_stored else [ir.Buffer(read.name, read.dtype, read.dims)]),
            *kernel.buffers,
        ),
        body=(*(stage.renamed(names.__getitem__) for stage in before.stages), *kernel.stages),
    )
    addresses = {names[own.name]: writer.addresses[own.name] for own in loaded}
    addresses |= {
        name: own for name, own in reader.addresses.items() if is_stored or name != read.name
    }
    return replace(reader, kernel=both, addresses=addresses).standing_for(writer, reader)


def _is_plain_vector_work(kernel: ir.Kernel) -> bool:
    is_vector_work = all(isinstance(stage, ir.Map | ir.Reduce) for stage in kernel.stages)
    is_plain = not any(own.indices or kernel.overhangs(own) for own in kernel.tensors)
    return is_vector_work and is_plain and not kernel.pin


def _could_take_stages(kernel: ir.Kernel) -> bool:
    computes = all(isinstance(stage, ir.Map | ir.Accumulating) for stage in kernel.stages)
    return computes and kernel.is_settled and kernel.may_take_whole_sums and not kernel.carried


def _is_plain_operand(read: ir.Tensor, kernel: ir.Kernel) -> bool:
    """Whether only the compute queue reads it, and from NRAM."""
    filters = {name for product in kernel.products for name in product.filter_parts}
    indices = {tensor.indices for tensor in kernel.tensors}
    return not (read.name in filters | indices or read.indices or kernel.overhangs(read))


def _parts_of(result: ir.Tensor, read: ir.Tensor) -> _Parts | None:
    """If the reader sees each element once, and splits the writer's axes without joining any."""
    long = [own for own in zip(read.dims, read.shape, read.strides, strict=True) if own[1] > 1]
    unused = {stride: (dim.axis, size) for dim, size, stride in long}
    if len(unused) < len(long):
        return None
    found: dict[Name, list[_Part]] = {}
    for dim, size, stride in zip(result.dims, result.shape, result.strides, strict=True):
        found[dim.axis], covered = [], 1
        while covered < size and stride * covered in unused:
            part = _Part(*unused.pop(stride * covered), step=covered)
            found[dim.axis].insert(0, part)
            covered *= part.size
        if covered != size:
            return None
    return None if unused else found


def _on_parts(operand: Operand, name: Name, parts: _Parts) -> Operand:
    """One of the writer's, on the reader's axes."""
    split = [parts[dim.axis] for dim in operand.dims]
    dims = tuple(Dim(part.axis) for own in split for part in own)
    if isinstance(operand, ir.Buffer):
        return replace(operand, name=name, dims=dims)
    shape = tuple(part.size for own in split for part in own)
    by_dim = zip(split, operand.strides, strict=True)
    strides = tuple(stride * part.step for own, stride in by_dim for part in own)
    return replace(operand, name=name, dims=dims, shape=shape, strides=strides)
