"""Collects the declarations of a kernel while it is made from the graph's operators."""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from mlu_bridges import graph as ops
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.dims import Dim
from mlu_bridges.kernel.launch import Address, Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.memory.views import arranged, memory_order
from mlu_sim.dtypes import DType
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import View


class Draft:
    def __init__(self, placement: Placement) -> None:
        self._nodes = placement.nodes
        self.axes: dict[Name, ir.Axis] = {}
        self._tensors: list[ir.Tensor] = []
        self._buffers: list[ir.Buffer] = []
        self._addresses: dict[Name, Address] = {}

    def axis(self, name: str, size: int, role: ir.Role) -> Name:
        self.axes[Name(name)] = ir.Axis(Name(name), size, role)
        return Name(name)

    def numbered_axes(self, stem: str, sizes: Iterable[int], role: ir.Role) -> list[Name]:
        return [self.axis(f"{stem}{number}", size, role) for number, size in enumerate(sizes)]

    def tensor(
        self, name: str, view: View, dims: Sequence[Dim | Name | None], fill: float = 0
    ) -> Name:
        """The view's axes follow `dims`. Where it has size 1, it broadcasts along a plain axis."""
        kept = [
            (dim if isinstance(dim, Dim) else Dim(dim), size, stride)
            for dim, size, stride in zip(dims, view.shape, view.strides, strict=True)
            if dim and (size > 1 or (isinstance(dim, Dim) and not dim.picked))
        ]
        tensor = ir.Tensor(
            Name(name),
            view.dtype,
            dims=tuple(dim for dim, _, _ in kept),
            shape=tuple(size for _, size, _ in kept),
            strides=tuple(stride for _, _, stride in kept),
            constant=self._nodes[Name(view.memory)].constant is not None,
            fill=fill,
            panel=self._nodes[Name(view.memory)].panel,
        )
        self._tensors.append(tensor)
        self._addresses[tensor.name] = Address(view.memory, view.offset)
        return tensor.name

    def as_in_memory(
        self, name: str, view: View, dims: Sequence[Dim | Name | None], fill: float = 0
    ) -> Name:
        """A tensor for the array, which takes it either way round, so copies need not transpose."""
        order = memory_order(view)
        return self.tensor(name, arranged(view, order), [dims[axis] for axis in order], fill)

    def buffer(
        self,
        name: str,
        dtype: DType,
        axes: Sequence[Name],
        carried: bool = False,
        memory: Literal["nram", "wram"] = "nram",
    ) -> Name:
        dims = tuple(Dim(axis) for axis in axes if self.axes[axis].size > 1)
        self._buffers.append(ir.Buffer(Name(name), dtype, dims, memory, carried=carried))
        return Name(name)

    def axes_of(self, tensors: Collection[Name]) -> list[Name]:
        """Those that any of the tensors follows."""
        followed = [own.axes for own in self._tensors if own.name in tensors]
        return [name for name in self.axes if any(name in axes for axes in followed)]

    def launch(self, stages: Sequence[ir.Stage], layer: str, types: Sequence[str]) -> Launch:
        axes = self.axes.values()
        tensors = self._tensors
        buffers = self._buffers
        kernel = ir.Kernel(tuple(axes), tuple(tensors), tuple(buffers), tuple(stages))
        return Launch(kernel, self._addresses, layer, tuple(types))


def windows(op: ops.Conv | ops.Pool, pixels: Sequence[Name], taps: Sequence[Name]) -> list[Dim]:
    axes = zip(pixels, op.strides, taps, op.dilations, op.pads, strict=True)
    return [Dim(axis, stride, tap, dilation, -pad) for axis, stride, tap, dilation, pad in axes]
