"""What each instruction does, for one core at a time, in plain NumPy."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.dtypes import E2M1, UINT8, Array
from mlu_sim.errors import Error
from mlu_sim.formats import MX_BLOCK, SPARSE_GROUP, SPARSE_KEPT
from mlu_sim.formula import work_register
from mlu_sim.isa.index import CORE, Index, evaluate
from mlu_sim.isa.operands import NRAM, SRAM, WRAM, Box, Tile, View
from mlu_sim.isa.program import Kernel, Program
from mlu_sim.reference.formulas import cast, compute, widened
from mlu_sim.reference.unrolling import Variables, issues_of, kernels_in_turn

_UNWRITTEN = 0xAB  # so that reading it shows
_COMBINE: dict[isa.Reduction, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def run_plainly(program: Program, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs of a verified program. Its waits allow program order, so they are passed over."""
    cards = [_Card(program.on_card(number), inputs, number) for number in range(program.cards)]
    for kernel, repeats in kernels_in_turn(program):
        for card in cards:
            card.run(kernel, repeats)
        for exchange in kernel.exchanges:
            sources = [card.view(exchange.source, repeats).flatten() for card in cards]
            for number, card in enumerate(cards):
                out = card.view(exchange.out, repeats)
                out[...] = _received(exchange, sources, number).reshape(out.shape)
    outputs = {}
    for buffer in program.outputs:
        parts = [
            own.shared[buffer.memory].view(buffer.dtype).reshape(buffer.shape) for own in cards
        ]
        outputs[buffer.name] = np.stack(parts) if buffer.dealt else parts[0]
    return outputs


def _received(exchange: isa.Exchange, sources: Sequence[Array], card: int) -> Array:
    """A remote output stands for the memory of the card's peer."""
    if isinstance(exchange, isa.Send):
        return sources[card]
    place = card // exchange.spacing % exchange.cards
    parts = [sources[card + (n - place) * exchange.spacing] for n in range(exchange.cards)]
    if exchange.scatters:
        parts = [np.split(part, exchange.cards)[place] for part in parts]
    if not exchange.reduces:
        return np.concatenate(parts)
    with np.errstate(all="ignore"):
        total = functools.reduce(_COMBINE[exchange.kind], map(widened, parts))
        return cast(total, exchange.out.dtype)


class _Card:
    def __init__(self, program: Program, inputs: Mapping[str, Array], number: int) -> None:
        self.program = program
        self.local: dict[tuple[str, int], Array] = {}
        self.shared = {name: np.zeros(size, UINT8) for name, size in program.memory_sizes.items()}
        given = {memory: values() for memory, values in program.data.items()}
        kept = (buffer for buffer in program.outputs if buffer.kept and buffer.name in inputs)
        for buffer in (*program.inputs, *kept):
            given[buffer.memory] = inputs[buffer.name][number if buffer.dealt else ...]
        for memory, array in given.items():
            self.shared[memory][:] = np.frombuffer(array.tobytes(), UINT8)

    def run(self, kernel: Kernel, repeats: Mapping[str, int]) -> None:
        """All but its exchanges."""
        program, shared = self.program, self.shared
        for stack in (stack for stack in program.stacks if stack.variable in repeats):
            shared[stack.memory] = shared[stack.members[repeats[stack.variable]]]
        if kernel.table:
            kernel = kernel.with_entries(kernel.table.read(shared[kernel.table.memory]))
        for work, cores in issues_of(kernel, program.arguments):
            if isinstance(work, isa.Work):
                for variables in filter(None, cores):
                    with np.errstate(all="ignore"):
                        _Core(program.chip, shared, self.local, variables, repeats).execute(work)

    def view(self, view: View, repeats: Mapping[str, int]) -> Array:
        return _Core(self.program.chip, self.shared, self.local, {}, repeats).view(view)


@dataclass
class _Core:
    chip: Chip
    shared: Mapping[str, Array]
    local: dict[tuple[str, int], Array]  # by memory, and core or cluster
    variables: Variables
    repeats: Mapping[str, int]

    def execute(self, work: isa.Work) -> None:
        match work:
            case isa.Load(held=held) if evaluate(held, self.variables):
                pass
            case isa.Load(out, box, fill):
                self._tile(out)[...] = self._padded(box, out, fill)
            case isa.Gather(out):
                self._tile(out)[...] = self._gathered(work)
            case isa.Store(box, source):
                self.view(box.view)[self._positions(box, source)] = self._tile(source)
            case isa.Move(out, source):
                self._tile(out)[...] = self._tile(source)
            case isa.Map(out, inputs):
                values = compute(work.formula, map(self._tile, inputs))
                self._tile(out)[...] = cast(values, out.dtype)
            case isa.Reduce(out, inputs, kind, formula):
                values = compute(formula, map(self._tile, inputs))
                axes = tuple(
                    axis for axis, size in enumerate(self._numbers(out.shape)) if size == 1
                )
                result = _COMBINE[kind].reduce(values, axes, values.dtype, keepdims=True)
                self._finish(work, result, kind)
            case isa.MatMul():
                x, w = self._factors(work)
                self._finish(work, x @ np.swapaxes(w, -1, -2), "add")
            case isa.Conv():
                self._finish(work, self._convolved(work), "add")

    def _padded(self, box: Box, tile: Tile, fill: float) -> Array:
        view = self.view(box.view)
        inside = np.array(True)
        nearest = []
        for positions, size in zip(self._positions(box, tile), view.shape, strict=True):
            inside = inside & (positions >= 0) & (positions < size)
            nearest.append(positions.clip(0, size - 1))
        return np.where(inside, view[tuple(nearest)], np.array(fill).astype(view.dtype))

    def _gathered(self, work: isa.Gather) -> Array:
        indices = self._tile(work.indices)
        view = work.source.view
        if ((indices < -work.count) | (indices >= work.count)).any():
            raise Error("An index is out of range.")
        choices = replace(
            view, shape=(*view.shape, work.count), strides=(*view.strides, work.stride)
        )
        return np.asarray(self.view(choices)[(*self._positions(work.source, work.out), indices)])

    def _factors(self, work: isa.Product) -> list[Array]:
        """Each operand less its zero point, in the type of the sums."""
        factors = []
        for tile, zero in ((work.x, work.x_zero), (work.w, work.w_zero)):
            offset = self._tile(zero) if isinstance(zero, Tile) else np.array(zero)
            factors.append(self._tile(tile).astype(work.sum_type) - offset.astype(work.sum_type))
        x, w = factors
        if work.w_scales:
            w = _fields(self._tile(work.w), bits=4).view(E2M1).astype(work.sum_type)
        if work.w_places:
            w = _spread(w, _fields(self._tile(work.w_places), bits=2))
        return [self._scaled(x, work.x_scales), self._scaled(w, work.w_scales)]

    def _scaled(self, codes: Array, scales: Tile | None) -> Array:
        if scales is None:
            return codes
        return np.asarray(codes * self._tile(scales).astype(codes.dtype).repeat(MX_BLOCK, -1))

    def _convolved(self, work: isa.Conv) -> Array:
        x, w = self._factors(work)
        shape = self._numbers(work.out.shape)
        sums = np.zeros(shape, work.sum_type)
        for tap in itertools.product(*map(range, w.shape[2:-1])):
            pixels = [
                np.arange(count) * stride + at * dilation
                for count, stride, at, dilation in zip(
                    shape[1:-2], work.strides, tap, work.dilations, strict=True
                )
            ]
            filters = np.moveaxis(w, (0, 1), (-3, -2))[tap]
            window = x[np.ix_(np.arange(len(x)), *pixels)]
            sums += np.einsum("...gc,gnc->...gn", window, filters)
        return sums

    def _finish(self, work: isa.Accumulating, result: Array, kind: isa.Reduction) -> None:
        if work.partial:
            partial = widened(self._tile(work.partial))
            register = work_register(kind, [partial.dtype, result.dtype])
            result = _COMBINE[kind](partial.astype(register), result.astype(register))
        values = compute(work.epilogue, [result, *map(self._tile, work.extras)])
        self._tile(work.out)[...] = cast(values, work.out.dtype)

    def _numbers(self, indices: Iterable[Index]) -> list[int]:
        return [int(evaluate(index, self.variables)) for index in indices]

    def _positions(self, box: Box, tile: Tile) -> tuple[Array, ...]:
        axes = zip(self._numbers(box.origin), self._numbers(tile.shape), strict=True)
        return np.ix_(*(np.arange(start, start + size) for start, size in axes))

    def _elements(self, memory: Array, operand: Tile | View) -> Array:
        offset, *shape = self._numbers([operand.offset, *operand.shape])
        strides = [stride * operand.dtype.itemsize for stride in operand.strides]
        return np.ndarray(shape, operand.dtype, memory, offset, strides)

    def view(self, view: View) -> Array:
        offset = evaluate(view.offset, self.repeats)
        return self._elements(self.shared[view.memory], replace(view, offset=offset))

    def _tile(self, tile: Tile) -> Array:
        chip = self.chip
        core = self.variables[CORE.name]
        owner = core // chip.cores_per_cluster if tile.memory == SRAM else core
        if (tile.memory, owner) not in self.local:
            sizes = {NRAM: chip.nram_bytes, WRAM: chip.wram_bytes, SRAM: chip.sram_bytes}
            self.local[tile.memory, owner] = np.full(sizes[tile.memory], _UNWRITTEN, UINT8)
        return self._elements(self.local[tile.memory, owner], tile)


def _fields(packed: Array, bits: int) -> Array:
    """Each byte along the last axis becomes several, its lowest bits first."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & (1 << bits) - 1
    return np.asarray(fields.reshape(*packed.shape[:-1], -1))


def _spread(kept: Array, places: Array) -> Array:
    """Each two terms go to their places among four. Two with the same place add up."""
    is_there = places[..., None] == np.arange(SPARSE_GROUP)
    by_place = np.where(is_there, kept[..., None], 0).reshape(-1, SPARSE_KEPT, SPARSE_GROUP)
    return np.asarray(by_place.sum(1, dtype=kept.dtype).reshape(*kept.shape[:-1], -1))
