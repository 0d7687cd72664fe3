"""Gives a kernel as few axes as its operands allow, so that tiles can run across their edges."""

import itertools
from dataclasses import replace
from typing import TypeVar

from mlu_bridges.kernel import ir
from mlu_sim.isa.notation import Name

Operand = TypeVar("Operand", ir.Tensor, ir.Buffer)


def collapse(kernel: ir.Kernel) -> ir.Kernel:
    """Drop the axes of size 1, and join neighbours that are one run in every tensor."""
    if kernel.listed or any(map(kernel.overhangs, kernel.tensors)):
        return kernel
    pinned = _named_axes(kernel)
    for axis in kernel.axes:
        if axis.size == 1 and axis.name not in pinned:
            kernel = _without(kernel, axis.name)
    for outer, inner in itertools.pairwise([axis.name for axis in kernel.axes]):
        if not pinned & {outer, inner} and _are_one_run(kernel, outer, inner):
            kernel = _without(kernel, outer, into=inner)
    return kernel


def _named_axes(kernel: ir.Kernel) -> set[str]:
    products = (stage for stage in kernel.stages if isinstance(stage, ir.Product))
    named: set[str] = {name for stage in products for name in (stage.columns, stage.depth)}
    return named | kernel.stops_by | {axis.name for axis in kernel.axes if axis.stop is not None}


def _are_one_run(kernel: ir.Kernel, outer: Name, inner: Name) -> bool:
    if kernel.axis[outer].role != kernel.axis[inner].role:
        return False
    if any((outer in own.axes) != (inner in own.axes) for own in kernel.operand.values()):
        return False
    for tensor in kernel.tensors:
        strides = {
            dim.axis: stride for dim, stride in zip(tensor.dims, tensor.strides, strict=True)
        }
        if outer in strides and strides[outer] != strides[inner] * kernel.axis[inner].size:
            return False
    return True


def _without(kernel: ir.Kernel, dropped: Name, into: Name | None = None) -> ir.Kernel:
    """The axis `into` takes over the dropped one's size."""
    sizes = {axis.name: axis.size for axis in kernel.axes if axis.name != dropped}
    if into:
        sizes[into] *= kernel.axis[dropped].size

    def narrowed(operand: Operand) -> Operand:
        if dropped not in operand.axes:
            return operand
        kept = [i for i, dim in enumerate(operand.dims) if dim.axis != dropped]
        dims = tuple(operand.dims[i] for i in kept)
        if isinstance(operand, ir.Buffer):
            return replace(operand, dims=dims)
        shape = tuple(sizes[dim.axis] for dim in dims)
        strides = tuple(operand.strides[i] for i in kept)
        return replace(operand, dims=dims, shape=shape, strides=strides)

    axes = (kernel.axis[name] for name in sizes)
    return replace(
        kernel,
        axes=tuple(replace(own, size=sizes[into]) if own.name == into else own for own in axes),
        tensors=tuple(narrowed(tensor) for tensor in kernel.tensors),
        buffers=tuple(narrowed(buffer) for buffer in kernel.buffers),
    )
