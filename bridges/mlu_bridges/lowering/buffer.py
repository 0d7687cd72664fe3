"""Gives stages buffers to work on, and copies each tile in or out where it changes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from mlu_bridges.kernel import ir
from mlu_sim.isa.notation import Name


def buffer(kernel: ir.Kernel) -> ir.Kernel:
    loops = {loop.name: loop for loop in ir.walk(kernel.body) if isinstance(loop, ir.Loop)}
    shared = next((loop.axes for loop in loops.values() if loop.shared), None)
    routes = {tensor.name: _route_of(tensor, kernel, shared) for tensor in kernel.tiled_tensors}
    inputs = [name for name in routes if name not in kernel.written]
    outputs = [name for name in routes if name in kernel.written]
    stores = [ir.Copy(name, routes[name][-1].name) for name in outputs]
    body = _with_stores(tuple(_on_tiles(kernel.body, inputs, routes, kernel)), stores, kernel)
    added = [stop for name in inputs + outputs for stop in routes[name]]
    return replace(kernel, buffers=(*added, *kernel.buffers), body=body)


def _on_tiles(
    body: Sequence[ir.Statement],
    pending: Sequence[Name],
    routes: Mapping[Name, Sequence[ir.Buffer]],
    kernel: ir.Kernel,
) -> Iterator[ir.Statement]:
    """Each `pending` input is copied in the innermost loop in which it changes."""
    inner = [loop for loop in ir.walk(body) if isinstance(loop, ir.Loop)]
    moving = [axis for loop in inner if _moves_on(loop, kernel) for axis in loop.axes]
    later = [name for name in pending if kernel.follows(name, moving)]
    if inner and kernel.products and _has_one_turn(inner[0], kernel):
        # The barrier of a load outside would keep the constants inside from loading early.
        later += [name for name in pending if name not in later and len(routes[name]) == 1]
    for name in pending:
        if name not in later:
            stops = [name, *(stop.name for stop in routes[name])]
            yield from (ir.Copy(out, source) for source, out in itertools.pairwise(stops))
    for statement in body:
        if isinstance(statement, ir.Loop):
            yield statement.around(_on_tiles(statement.body, later, routes, kernel))
        elif isinstance(statement, ir.Stage):
            yield statement.renamed(lambda name: routes[name][-1].name if name in routes else name)


def _route_of(
    tensor: ir.Tensor, kernel: ir.Kernel, shared: Sequence[Name] | None
) -> list[ir.Buffer]:
    """The buffers that its tiles pass through. A cluster's cores differ along the `shared` axes."""
    name, dtype, dims = tensor.name, tensor.dtype, tensor.dims
    own = ir.Buffer(Name(f"{name}_tile"), dtype, dims, memory_for(tensor, kernel))
    if shared is None or not is_fetched_once(tensor, kernel, shared):
        return [own]
    return [ir.Buffer(Name(f"{name}_shared"), dtype, dims, "sram"), own]


def memory_for(tensor: ir.Tensor, kernel: ir.Kernel) -> Literal["nram", "wram"]:
    """Where a core keeps its tiles."""
    return "wram" if tensor.name in kernel.filter_parts else "nram"


def is_fetched_once(tensor: ir.Tensor, kernel: ir.Kernel, shared: Sequence[Name]) -> bool:
    """For all cores of a cluster, if they differ only along the `shared` axes."""
    if tensor.held or tensor.indices or tensor.name not in kernel.factors:
        return False
    # A cluster takes one listed item at a time.
    differing = [axis for axis in shared if not kernel.axis[axis].listed]
    return not kernel.follows(tensor.name, differing) and kernel.stops_by.isdisjoint(differing)


def _has_one_turn(loop: ir.Loop, kernel: ir.Kernel) -> bool:
    """Whether it deals one tile at most to each core."""
    is_dealt = all(kernel.axis[name].role != "sum" for name in loop.axes)
    return is_dealt and not kernel.listed and kernel.turns(loop) == 1


def _moves_on(loop: ir.Loop, kernel: ir.Kernel) -> bool:
    """Whether it may reach other tiles than one fixed one."""
    stops_early = any(kernel.axis[axis].stop is not None for axis in loop.axes)
    return kernel.tiles(loop) > 1 or stops_early


def _with_stores(
    body: tuple[ir.Statement, ...], stores: Sequence[ir.Copy], kernel: ir.Kernel
) -> tuple[ir.Statement, ...]:
    """A tile of results is stored once its sum is over."""
    last = body[-1]
    if isinstance(last, ir.Loop) and all(kernel.axis[name].role != "sum" for name in last.axes):
        return (*body[:-1], last.around(_with_stores(last.body, stores, kernel)))
    return (*body, *stores)
