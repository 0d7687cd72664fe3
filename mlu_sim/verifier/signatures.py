"""The operands that each instruction accepts: memories, types and shapes."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from mlu_sim import isa, limits
from mlu_sim.chip import Chip
from mlu_sim.dtypes import BOOL, E8M0, INT32, INT64, UINT8, is_float, value_range
from mlu_sim.errors import Error, suggestion
from mlu_sim.formats import MX_BLOCK, MXFP4, TERMS_IN_A_BYTE_OF_PLACES, product_format
from mlu_sim.formula import NARROWING, PRIMITIVES, Formula
from mlu_sim.isa.index import Index, Ints
from mlu_sim.isa.operands import LOCAL_MEMORIES, NRAM, WRAM, Box, Tile, window_span
from mlu_sim.isa.text import spell_instruction
from mlu_sim.trace import Scope, Site


def expect(holds: object, rule: str) -> None:
    if not holds:
        raise Error(rule)


def with_instruction(fault: Error, instruction: isa.Instruction) -> Error:
    return Error(f"{fault} The instruction is: {spell_instruction(instruction)}")


def check_signature(site: Site, chip: Chip) -> None:
    work, scope = site.work, site.scope
    for tile in site.tiles:
        _check_tile(tile, scope)
    match work:
        case isa.Load(tile, box, fill):
            _check_copy(tile, box)
            if fill and not is_float(tile.dtype):
                low, high = value_range(tile.dtype)
                fits = low <= fill <= high and fill == int(fill)
                expect(fits, f"The fill is a value of {tile.dtype}.")
        case isa.Store(box, tile):
            _check_copy(tile, box)
            _check_memory([tile], NRAM)
        case isa.Gather(tile, box, indices, count):
            _check_copy(tile, box)
            _check_memory([tile, indices], NRAM)
            _check_broadcast([indices], tile.shape, scope)
            expect(indices.dtype in (INT32, INT64), "Indices are int32 or int64.")
            expect(count >= 1, "The count is positive.")
        case isa.Move(out, source):
            _check_memory([out], NRAM, WRAM)
            expect(out.dtype == source.dtype, "A copy keeps the type.")
            _check_same(out.shape, source.shape, scope)
        case isa.Map(out, inputs):
            _check_memory([out], NRAM, WRAM)
            _check_memory(inputs, NRAM)
            _check_broadcast(inputs, out.shape, scope)
            _check_formula(work.formula, len(inputs))
        case isa.Reduce(out, inputs):
            expect(inputs, "It has an input.")
            _check_memory(inputs, NRAM)
            _check_formula(work.formula, len(inputs))
            expect(work.sum_type != BOOL, "It reduces numbers, not booleans.")
            _check_ranks([out, *inputs], len(out.shape))
            _check_broadcast([out, *inputs], broadcast_shape(inputs), scope)
            _check_effort(broadcast_shape(inputs), scope)
        case isa.MatMul() | isa.Conv():
            _check_product(work, scope, chip)
            summed = work.w.shape[2:] if isinstance(work, isa.Conv) else work.w.shape[-1:]
            _check_effort(work.out.shape + summed, scope)
    if isinstance(work, isa.Accumulating):
        partial = [work.partial] if work.partial else []
        _check_memory([work.out, *partial, *work.extras], NRAM)
        _check_broadcast([*partial, *work.extras], work.out.shape, scope)
        _check_formula(work.epilogue, 1 + len(work.extras))


def _check_tile(tile: Tile, scope: Scope) -> None:
    expect(tile.memory in LOCAL_MEMORIES, "A tile lies in nram, wram or sram.")
    if not tile.shape:
        return
    expect(min(tile.strides) >= 0, "A tile's strides are not negative.")
    expect(min(scope.least_of(tile.shape)) >= 1, "A tile's extents are positive.")
    shape = scope.greatest_of(tile.shape)
    limits.check_tensor("A tile", shape, tile.dtype.itemsize)
    # In Python's integers, where a huge stride cannot wrap around.
    reach = sum(map(operator.mul, shape, tile.strides)) - sum(tile.strides)
    if reach > limits.MEMORY_BYTES:
        raise Error(f"Overflow: a tile reaches far outside {tile.memory}.")


def broadcast_shape(tiles: Sequence[Tile]) -> tuple[Index, ...]:
    by_axis = zip(*(tile.shape for tile in tiles), strict=True)
    return tuple(next((extent for extent in extents if extent != 1), 1) for extents in by_axis)


def _check_product(work: isa.MatMul | isa.Conv, scope: Scope, chip: Chip) -> None:
    out, x, w = work.out, work.x, work.w
    _check_memory([x], NRAM)
    _check_memory([w], WRAM)
    if not chip.rate(product_format(x.dtype, w.dtype)):
        raise Error(f"The matrix unit of {chip.name} cannot multiply {x.dtype} by {w.dtype}.")
    w = _unpacked(work, scope, chip)
    for operand, zero in ((x, work.x_zero), (w, work.w_zero)):
        expect(zero == 0 or not is_float(operand.dtype), "Only integers have a zero point.")
        if isinstance(zero, Tile):
            expect(zero.dtype == operand.dtype, "A zero point has its operand's type.")
            _check_broadcast([zero], operand.shape, scope)
        else:
            low, high = value_range(operand.dtype)
            expect(low <= zero <= high, "A zero point is a value of its operand's type.")
    if isinstance(work, isa.MatMul):
        _check_ranks([out, x, w], max(len(out.shape), 2))
        _check_same(
            (*x.shape[-2:], w.shape[-2]), (out.shape[-2], w.shape[-1], out.shape[-1]), scope
        )
        _check_broadcast([x], out.shape[:-1] + x.shape[-1:], scope)
        _check_broadcast([w], out.shape[:-2] + w.shape[-2:], scope)
        return
    _check_ranks([out, x, w], len(work.strides) + 3)
    expect(len(work.dilations) == len(work.strides), "Each pixel axis has a dilation.")
    steps = work.strides + work.dilations
    expect(all(1 <= step < 1 << 20 for step in steps), "Strides and dilations are positive.")
    windows = zip(out.shape[1:-2], w.shape[2:-1], work.strides, work.dilations, strict=True)
    pixels = [window_span(*window) for window in windows]
    _check_same(x.shape, (out.shape[0], *pixels, w.shape[0], w.shape[-1]), scope)
    _check_same(out.shape[-2:], w.shape[:2], scope)


def _unpacked(work: isa.MatMul | isa.Conv, scope: Scope, chip: Chip) -> Tile:
    """The filter, with the shape that it stands for."""
    x, w = work.x, work.w
    has_scales = product_format(x.dtype, w.dtype) is MXFP4
    given = bool(work.x_scales), bool(work.w_scales)
    expect(given == (has_scales, has_scales), "Both operands have scales in MXFP4, and only there.")
    if not work.is_packed:
        return w
    expect(x.shape and w.shape, "The operands have axes.")
    expect(work.w_zero == 0, "A packed filter has no zero point.")
    terms = w.shape[-1] * (2 if has_scales else 1) * (2 if work.w_places else 1)
    w = replace(w, shape=(*w.shape[:-1], terms))
    for part, operand, memory, dtype, share in (
        (work.x_scales, x, NRAM, E8M0, MX_BLOCK),
        (work.w_scales, w, WRAM, E8M0, MX_BLOCK),
        (work.w_places, w, WRAM, UINT8, TERMS_IN_A_BYTE_OF_PLACES),
    ):
        if part:
            _check_memory([part], memory)
            expect(part.dtype == dtype and part.shape, f"Scales are {E8M0}, and places uint8.")
            _check_same((*part.shape[:-1], part.shape[-1] * share), operand.shape, scope)
    if work.w_places and not chip.matrix.sparse_speedup:
        raise Error(f"The matrix unit of {chip.name} has no mode for 2:4 weights.")
    return w


def _check_effort(extents: Sequence[Index], scope: Scope) -> None:
    """Operands that broadcast or overlap can ask for far more work than their bytes suggest."""
    if math.prod(scope.greatest_of(extents)) > limits.TERMS:
        raise Error(f"An instruction sums at most {limits.TERMS:,} terms.")


def _check_copy(tile: Tile, box: Box) -> None:
    expect(tile.dtype == box.view.dtype, "A copy keeps the type.")
    ranks = {len(tile.shape), len(box.origin), len(box.view.shape)}
    expect(len(ranks) == 1, "The tile, the view and the origin have the same number of axes.")


def _check_memory(tiles: Sequence[Tile], *memories: str) -> None:
    for tile in tiles:
        if tile.memory not in memories:
            raise Error(f"An operand in {tile.memory} belongs in {memories[0]}.")


def _check_ranks(tiles: Sequence[Tile], rank: int) -> None:
    for tile in tiles:
        if len(tile.shape) != rank:
            raise Error(f"Each operand has {rank} axes.")


def _equal(a: Ints, b: Ints) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return a is b or bool((a == b).all())


def _check_same(a: Sequence[Index], b: Sequence[Index], scope: Scope) -> None:
    if tuple(a) == tuple(b):
        return
    same = len(a) == len(b) and all(map(_equal, scope.values(a), scope.values(b)))
    expect(same, "The operands' shapes do not agree.")


def _check_broadcast(tiles: Sequence[Tile], shape: Sequence[Index], scope: Scope) -> None:
    _check_ranks(tiles, len(shape))
    for tile in tiles:
        stretched = [full if own == 1 else own for own, full in zip(tile.shape, shape, strict=True)]
        _check_same(stretched, shape, scope)


def _check_formula(formula: Formula, arity: int) -> None:
    if formula.arity != arity:
        raise Error(f"The formula takes {formula.arity} inputs and has {arity}.")
    if len(formula.steps) > limits.FORMULA_STEPS:
        raise Error(f"A formula has at most {limits.FORMULA_STEPS} steps.")
    for step in formula.steps:
        if step.op not in PRIMITIVES:
            raise Error(f"There is no step {step.op!r}. {suggestion(step.op, PRIMITIVES)}")
        wanted = PRIMITIVES[step.op].arity
        if len(step.args) != wanted:
            raise Error(f"{step.op} takes {wanted} arguments.")
        expect(
            (step.dtype is None) != (step.op in NARROWING), "Only cast and saturate name a type."
        )
