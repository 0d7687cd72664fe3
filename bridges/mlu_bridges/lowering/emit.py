"""Writes a kernel's statements as instructions, with an address and a shape for each operand."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypedDict

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import TABLE, Launch
from mlu_bridges.lowering.layout import Layout
from mlu_bridges.lowering.position import Position
from mlu_sim import isa
from mlu_sim.dtypes import Shape
from mlu_sim.formula import Formula
from mlu_sim.isa import program
from mlu_sim.isa.index import Index
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import Box, Tile, View, dense_strides


class _Factors(TypedDict):
    x: Tile
    w: Tile
    x_zero: Tile | int
    w_zero: Tile | int
    x_scales: Tile | None
    w_scales: Tile | None
    w_places: Tile | None


class _Ending(TypedDict):
    partial: Tile | None
    epilogue: Formula
    extras: tuple[Tile, ...]


def emit(launch: Launch, ordered: Sequence[ir.Statement], layout: Layout) -> program.Kernel:
    """`ordered` is the body of its kernel, with the waits."""
    kernel = launch.kernel
    body = _Emitter(launch, layout).block(ordered, Position.outside(kernel))
    table = None
    if kernel.listed:
        memory, offset = launch.addresses[TABLE]
        assert isinstance(offset, int)
        table = program.Table(memory, offset, kernel.listed.listed)
    names = launch.layer, launch.ops
    return program.Kernel(
        *names, kernel.cores, tuple(body), launch.useful_macs, launch.by_turn, table
    )


class _Emitter:
    def __init__(self, launch: Launch, layout: Layout) -> None:
        self.launch = launch
        self.kernel = launch.kernel
        self.layout = layout
        full = self.kernel.tile
        self._strides = {own.name: dense_strides(own.extents(full)) for own in self.kernel.buffers}
        self._views = {own.name: _view(own, launch) for own in self.kernel.tensors}
        # Of the bank that each buffer is using.
        self._offsets: dict[Name, Index] = {name: own.start for name, own in layout.items()}

    def block(self, body: Sequence[ir.Statement], at: Position) -> Iterator[program.Statement]:
        for statement in body:
            if isinstance(statement, ir.Copy):
                self._take_banks(statement, at.turn)
        for statement in body:
            if isinstance(statement, ir.Loop):
                count, lets, inside = at.enter(statement, self.kernel)
                inner = (*lets, *self.block(statement.body, inside))
                yield from inner if count == 1 else [program.Loop(statement.name, count, inner)]
            elif isinstance(statement, ir.Exchange):
                yield self._exchange(statement, at)
            elif isinstance(statement, ir.Stage):
                work = self._work(statement, at)
                is_guarded = isinstance(work, isa.Store) and at.has_rows != 1
                yield program.Loop("unless_empty", at.has_rows, (work,)) if is_guarded else work
            else:
                yield statement

    def _take_banks(self, copy: ir.Copy, turn: Index) -> None:
        for name in (copy.out, copy.source):
            own = self.kernel.operand[name]
            if isinstance(own, ir.Buffer) and own.banks > 1:
                _, start, end = self.layout[name]
                self._offsets[name] = start + turn % own.banks * ((end - start) // own.banks)

    def _work(self, stage: ir.Stage, at: Position) -> isa.Work:
        match stage:
            case ir.Copy():
                return self._copy(stage, at)
            case ir.Map(out, inputs, function):
                axes = self.kernel.axes_of(out)
                return isa.Map(
                    self._along(out, axes, at), self._all_along(inputs, axes, at), function
                )
            case ir.Gather(out, source, indices, count, stride):
                axes = [dim.axis for dim in self.kernel.operand[source].dims]
                result, picks = self._all_along((out, indices), axes, at)
                return isa.Gather(result, self._box(source, at), picks, count, stride)
            case ir.Reduce(out, inputs, kind, formula):
                axes = self.kernel.axes_of(out, *inputs)
                tiles = self._all_along(inputs, axes, at)
                ending = self._ending(stage, axes, at)
                return isa.Reduce(self._along(out, axes, at), tiles, kind, formula, **ending)
            case ir.Conv():
                return self._conv(stage, at)
        assert isinstance(stage, ir.MatMul)
        return self._matmul(stage, at)

    def _exchange(self, stage: ir.Exchange, at: Position) -> isa.Exchange:
        out, source = (self._box(name, at).view for name in (stage.out, stage.source))
        if isinstance(stage, ir.Send):
            return isa.Send(out, source, stage.to)
        assert isinstance(stage, ir.Collective)
        return isa.Collective(out, source, stage.pattern, stage.cards, stage.spacing, stage.kind)

    def _copy(self, copy: ir.Copy, at: Position) -> isa.Work:
        out, source = self.kernel.operand[copy.out], self.kernel.operand[copy.source]
        if isinstance(source, ir.Tensor):
            box = self._box(source.name, at)
            tile = self._tile(out.name, at)
            if source.indices:
                axes = [dim.axis for dim in source.dims]
                picks = self._along(self.kernel.buffer_after(source.indices), axes, at)
                return isa.Gather(tile, box, picks, source.index_count, source.index_stride)
            if source.panel:
                tile, box = _from_panels(tile, box, source, self.kernel)
            return isa.Load(tile, box, source.fill, source.held)
        if isinstance(out, ir.Tensor):
            return isa.Store(self._box(out.name, at), self._tile(source.name, at))
        return isa.Move(self._tile(out.name, at), self._tile(source.name, at))

    def _matmul(self, stage: ir.MatMul, at: Position) -> isa.MatMul:
        rows = [name for name in self.kernel.axes_of(stage.out) if name != stage.columns]
        # The instruction's last axis of rows is one that shares its filter.
        shares = rows and rows[-1] not in self.kernel.operand[stage.w].axes
        batch, row = (rows[:-1], rows[-1]) if shares else (rows, None)
        out_axes = [*batch, row, stage.columns]
        return isa.MatMul(
            self._along(stage.out, out_axes, at),
            **self._factors(stage, [*batch, row], [*batch, stage.columns], at),
            **self._ending(stage, out_axes, at),
        )

    def _conv(self, stage: ir.Conv, at: Position) -> isa.Conv:
        dims = {dim.axis: dim for dim in self.kernel.operand[stage.x].dims}
        windows = [dims[name] for name in stage.pixels]
        x_axes = [stage.batch, *stage.pixels, stage.groups]
        w_axes = [stage.groups, stage.columns, *(window.tap for window in windows)]
        out_axes = [stage.batch, *stage.pixels, stage.groups, stage.columns]
        return isa.Conv(
            self._along(stage.out, out_axes, at),
            strides=tuple(window.stride for window in windows),
            dilations=tuple(window.dilation for window in windows),
            **self._factors(stage, x_axes, w_axes, at),
            **self._ending(stage, out_axes, at),
        )

    def _factors(
        self,
        stage: ir.Product,
        x_axes: Sequence[Name | None],
        w_axes: Sequence[Name | None],
        at: Position,
    ) -> _Factors:
        """Each has these axes, and then all its others as one."""
        outer = {*x_axes, *w_axes}

        def tile(name: Name, axes: Sequence[Name | None]) -> Tile:
            depth = [own for own in self.kernel.axes_of(name) if own not in outer]
            depth = depth or [stage.depth]
            return _joined(self._along(name, [*axes, *depth], at, unfolded=False), len(depth))

        def zero(given: Name | int, axes: Sequence[Name | None]) -> Tile | int:
            return tile(given, axes) if isinstance(given, Name) else given

        return {
            "x": tile(stage.x, x_axes),
            "w": tile(stage.w, w_axes),
            "x_zero": zero(stage.x_zero, x_axes),
            "w_zero": zero(stage.w_zero, w_axes),
            "x_scales": tile(stage.x_scales, x_axes) if stage.x_scales else None,
            "w_scales": tile(stage.w_scales, w_axes) if stage.w_scales else None,
            "w_places": tile(stage.w_places, w_axes) if stage.w_places else None,
        }

    def _ending(self, stage: ir.Accumulating, axes: Sequence[Name | None], at: Position) -> _Ending:
        return {
            "partial": self._along(stage.partial, axes, at) if stage.partial else None,
            "epilogue": stage.epilogue,
            "extras": self._all_along(stage.extras, axes, at),
        }

    def _box(self, name: Name, at: Position) -> Box:
        dims = self.kernel.operand[name].dims
        return Box(self._views[name], tuple([dim.origin(at.starts) for dim in dims]))

    def _tile(self, name: Name, at: Position) -> Tile:
        """With the buffer's own axes."""
        buffer = self.kernel.operand[name]
        return self._in_its_bank(name, tuple(buffer.extents(at.extents)), self._strides[name])

    def _along(
        self, name: Name, axes: Sequence[Name | None], at: Position, unfolded: bool = True
    ) -> Tile:
        """With these axes, of size 1 where it does not follow one. Unfolded windows overlap."""
        extents: dict[Name | None, Index] = dict.fromkeys(axes, 1)
        strides = dict.fromkeys(axes, 0)
        for dim, stride in zip(self.kernel.operand[name].dims, self._strides[name], strict=True):
            if dim.tap and unfolded:
                extents |= {axis: at.extents[axis] for axis in dim.axes}
                strides |= {dim.axis: stride * dim.stride, dim.tap: stride * dim.dilation}
            else:
                extents[dim.axis], strides[dim.axis] = dim.extent(at.extents), stride
        shape, steps = [extents[axis] for axis in axes], [strides[axis] for axis in axes]
        return self._in_its_bank(name, tuple(shape), tuple(steps))

    def _in_its_bank(self, name: Name, shape: tuple[Index, ...], strides: Shape) -> Tile:
        buffer = self.kernel.operand[name]
        return Tile(buffer.memory, self._offsets[name], buffer.dtype, shape, strides)

    def _all_along(
        self, names: Sequence[Name], axes: Sequence[Name | None], at: Position
    ) -> tuple[Tile, ...]:
        return tuple(self._along(name, axes, at) for name in names)


def _view(tensor: ir.Tensor, launch: Launch) -> View:
    memory, offset = launch.addresses[tensor.name]
    return View(memory, offset, tensor.dtype, tensor.shape, tensor.strides)


def _from_panels(tile: Tile, box: Box, tensor: ir.Tensor, kernel: ir.Kernel) -> tuple[Tile, Box]:
    width, view = tensor.panel, box.view
    assert width
    *outer, column = box.origin
    shape, strides = tuple(tensor.stored_extents(view.shape)), tensor.stored_strides
    if kernel.tile[tensor.dims[-1].axis] > width:
        extents = tuple(tensor.stored_extents(tile.shape))
        tile = replace(tile, shape=extents, strides=(*tile.strides[:-1], width, 1))
        return tile, Box(replace(view, shape=shape, strides=strides), (*outer, column // width, 0))
    # The panels continue the first axis, so the tile keeps its form and the host need not copy it.
    view = replace(
        view, shape=(shape[0] * shape[-2], *shape[1:-2], width), strides=(*strides[:-2], 1)
    )
    return tile, Box(view, (column // width * shape[0] + outer[0], *outer[1:], 0))


def _joined(tile: Tile, count: int) -> Tile:
    """With its last axes, which lie side by side, as one."""
    if count == 1:
        return tile
    extent = functools.reduce(operator.mul, tile.shape[-count:])
    return replace(
        tile,
        shape=(*tile.shape[:-count], extent),
        strides=(*tile.strides[:-count], tile.strides[-1]),
    )
