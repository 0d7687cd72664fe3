"""What makes an MLU graph legal. Checked after each stage, so a fault shows where it is made."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from mlu_bridges.graph import operators as ir
from mlu_bridges.graph.bands import Band
from mlu_bridges.graph.ir import Graph
from mlu_bridges.graph.operators import Node, Operator
from mlu_sim.conversion import Axpy, Conversion
from mlu_sim.dtypes import BOOL, INT32, INT64, INTEGERS, STORED, Shape, is_float
from mlu_sim.formats import product_format
from mlu_sim.isa.notation import Name

# Each clause is whether something holds, and a sentence that says what. Later ones rely on earlier.
Clauses: TypeAlias = Iterator[tuple[object, str]]
Op = TypeVar("Op", bound=Operator)
Rule: TypeAlias = Callable[[Op, Node, Graph], Clauses]
_RULES: dict[type[Operator], Rule[Any]] = {}


def fault_in(graph: Graph) -> str | None:
    known = set(graph.inputs.values())
    known |= {name for name, node in graph.nodes.items() if node.kind != "tensor"}
    for operator in graph.operators:
        if missing := [name for name in operator.reads if name not in known]:
            return f"{operator.out} reads {missing[0]} before it is computed."
        if operator.out in known:
            return f"{operator.out} is written twice."
        known.add(operator.out)
        if rule := first_broken(_clauses(operator, graph)):
            return f"In the {type(operator).__name__.lower()} of {operator.out}: {rule}"
    missing = [name for name in graph.outputs.values() if name not in known]
    return f"Nothing computes the output {missing[0]}." if missing else None


def first_broken(clauses: Clauses) -> str | None:
    return next((rule for holds, rule in clauses if not holds), None)


def _clauses(op: Operator, graph: Graph) -> Clauses:
    out = graph.nodes[op.out]
    yield type(op) in _RULES, "An operator must have a rule."
    yield sorted(out.layout) == list(range(out.rank)), "The layout must be an order of the axes."
    yield (
        out.size and out.dtype in STORED.values(),
        "The result must have elements that the chip stores.",
    )
    yield from _RULES[type(op)](op, out, graph)
    if isinstance(op, ir.Accumulating):
        yield (
            op.epilogue.arity == 1 + len(op.extras),
            "The epilogue must take the sums and the extras.",
        )
        by_expert = [
            n for n in op.extras if isinstance(op, ir.ExpertMatMul) and graph.nodes[n].rank > 2
        ]
        others = [name for name in op.extras if name not in by_expert]
        yield _fit(graph, others, out.shape), "The extras must broadcast to the result."


def _rule(*kinds: type[Operator]) -> Callable[[Rule[Op]], Rule[Op]]:
    def register(rule: Rule[Op]) -> Rule[Op]:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def _stretches(shape: Shape, target: Shape) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def _fit(graph: Graph, names: Sequence[Name], shape: Shape) -> bool:
    return all(_stretches(graph.nodes[name].shape, shape) for name in names)


def _joint_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    return tuple(
        map(max, zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
    )


@_rule(ir.Map)
def _map(op: ir.Map, out: Node, graph: Graph) -> Clauses:
    match op.function:
        case Conversion(beta=beta):
            arity = 2 if beta else 1
        case Axpy():
            arity = 2
        case formula:
            arity = formula.arity
    yield len(op.inputs) == arity >= 1, "The function must take the inputs."
    yield _fit(graph, op.inputs, out.shape), "The inputs must broadcast to the result."


@_rule(ir.Affine)
def _affine(op: ir.Affine, out: Node, graph: Graph) -> Clauses:
    factors = [graph.nodes[name] for name in (op.scale, op.bias)]
    yield all(node.kind == "const" for node in factors), "The scale and the bias must be constant."
    yield _fit(graph, op.reads, out.shape), "The inputs must broadcast to the result."


@_rule(ir.Dequantize, ir.Codes)
def _coding(op: ir.Dequantize | ir.Codes, out: Node, graph: Graph) -> Clauses:
    x = graph.nodes[op.x]
    codes, real = (x, out) if isinstance(op, ir.Dequantize) else (out, x)
    narrow = codes.dtype in INTEGERS or codes.dtype.itemsize < real.dtype.itemsize
    yield narrow and is_float(real.dtype), "Codes must be integers or narrower floats, for floats."
    yield x.shape == out.shape, "The shape must stay."


@_rule(ir.Reduce)
def _reduce(op: ir.Reduce, out: Node, graph: Graph) -> Clauses:
    yield len(op.inputs) == op.formula.arity >= 1, "The formula must take the inputs."
    domain = _joint_shape([out.shape, *(graph.nodes[name].shape for name in op.inputs)])
    yield _fit(graph, op.inputs, domain), "The inputs must broadcast together."
    yield set(op.axes) <= set(range(len(domain))), "The axes must be the inputs'."
    kept = tuple(1 if axis in op.axes else size for axis, size in enumerate(domain))
    yield (
        out.shape == kept,
        "The result must have size 1 along the axes, and the inputs' elsewhere.",
    )
    yield graph.sum_type(op) != BOOL, "It must reduce numbers."


def _window(op: ir.Pool | ir.Conv, x: Node, out: Node, taps: Shape) -> Clauses:
    counts = {len(taps), len(op.strides), len(op.dilations), len(op.pads)}
    yield counts == {x.rank - 2} == {out.rank - 2}, "Each pixel axis must have a window."
    yield min(taps + op.strides + op.dilations, default=0) >= 1, "Taps and steps must be positive."
    yield x.shape[0] == out.shape[0], "The batch must stay."


@_rule(ir.Pool)
def _pool(op: ir.Pool, out: Node, graph: Graph) -> Clauses:
    x = graph.nodes[op.x]
    yield from _window(op, x, out, op.taps)
    yield x.shape[1] == out.shape[1], "The channels must stay."


def _factors(op: ir.Product, out: Node, graph: Graph) -> Clauses:
    x, w = graph.nodes[op.x], graph.nodes[op.w]
    if op.widen:
        yield op.widen.arity == 1 + len(op.w_extras), "Widening must take w and its extras."
        yield op.wide_type, "Widening must have a type."
        w = replace(w, dtype=op.wide_type or w.dtype)
    yield not op.is_packed or op.w_zero == 0, "A packed filter must have no zero point."
    yield bool(op.x_scales) == bool(op.w_scales), "Both operands must have scales, or neither."
    yield product_format(x.dtype, w.dtype), "The matrix unit must have a format for the operands."
    for operand, zero in ((x, op.x_zero), (w, op.w_zero)):
        yield zero == 0 or not is_float(operand.dtype), "Only integers may have a zero point."
        if isinstance(zero, Name):
            yield (
                graph.nodes[zero].dtype == operand.dtype,
                "A zero point must have its codes' type.",
            )
            yield _fit(graph, [zero], operand.shape), "A zero point must broadcast to its codes."


def _widened_shape(op: ir.Product, graph: Graph) -> Shape:
    w = _joint_shape([graph.nodes[name].shape for name in (op.w, *op.w_extras)])
    return (*w[: -op.depth_axes], math.prod(w[-op.depth_axes :]) * op.terms_in_a_code)


@_rule(ir.ExpertMatMul)
def _expert_matmul(op: ir.ExpertMatMul, out: Node, graph: Graph) -> Clauses:
    x, w, table = graph.nodes[op.x].shape, _widened_shape(op, graph), graph.nodes[op.table]
    yield (len(x), len(w)) == (2, 3) and x[1] == w[2], "The operands must be [S, K] and [E, N, K]."
    yield out.shape == (x[0], w[1]), "The result must be [S, N]."
    by_expert = [name for name in op.extras if graph.nodes[name].rank > 2]
    yield _fit(graph, by_expert, (w[0], 1, w[1])), "An extra of each expert must be [E, 1, N]."
    is_table = (table.dtype, table.shape) == (INT32, (len(op.assumed),))
    yield is_table, "The table must be a vector of int32, as long as what is assumed."
    tiles, rest = divmod(table.size, len(ir.TileField))
    yield tiles > 1 and not rest and op.rows >= 1, "The table must have room for several tiles."
    yield from _factors(op, out, graph)


@_rule(ir.MatMul)
def _matmul(op: ir.MatMul, out: Node, graph: Graph) -> Clauses:
    x = graph.nodes[op.x].shape
    w = _widened_shape(op, graph)
    yield min(len(x), len(w)) >= 2 and x[-1] == w[-1], "The operands must be [M, K] and [N, K]."
    batch = _joint_shape([x[:-2], w[:-2]])
    yield _stretches(x[:-2], batch) and _stretches(w[:-2], batch), "The batches must broadcast."
    yield out.shape == (*batch, x[-2], w[-2]), "The result must be [M, N]."
    yield from _factors(op, out, graph)


@_rule(ir.Conv)
def _conv(op: ir.Conv, out: Node, graph: Graph) -> Clauses:
    x = graph.nodes[op.x]
    w = _joint_shape([graph.nodes[name].shape for name in (op.w, *op.w_extras)])
    taps, within = w[2 : len(w) - op.depth_axes + 1], w[len(w) - op.depth_axes + 1 :]
    yield from _window(op, x, out, taps)
    groups, rest = divmod(x.shape[1], w[1] * math.prod(within) * op.terms_in_a_code)
    yield not rest and w[0] % groups == 0, "The channels and the filters must form groups."
    yield out.shape[1] == w[0], "The result must have a channel for each filter."
    yield from _factors(op, out, graph)


@_rule(ir.Depthwise)
def _depthwise(op: ir.Depthwise, out: Node, graph: Graph) -> Clauses:
    x, w = graph.nodes[op.x], graph.nodes[op.w]
    yield from _window(op, x, out, w.shape[2:])
    yield x.shape[1] == out.shape[1] == w.shape[0], "Each channel must have its own filters."
    yield w.shape[1] <= out.shape[-1], "There must be an output for each shift."
    yield op.dilations[-1] == 1, "The last axis must not be dilated."
    yield from _factors(op, out, graph)


@_rule(ir.Attention)
def _attention(op: ir.Attention, out: Node, graph: Graph) -> Clauses:
    q, k, v = (graph.nodes[name] for name in (op.q, op.k, op.v))
    yield q.rank == k.rank == v.rank == out.rank >= 2, "The operands must have one rank."
    for codes, widen, scales in ((k, op.k_widen, op.k_scales), (v, op.v_widen, op.v_scales)):
        yield (widen.arity if widen else 1) == 1 + len(scales), "Widening must take the scales."
        yield _fit(graph, scales, codes.shape), "The scales must broadcast to their codes."
    plain = (own for own, widen in ((q, None), (k, op.k_widen), (v, op.v_widen)) if not widen)
    are_floats = {is_float(own.dtype) for own in plain}
    yield are_floats == {op.rounding is None}, "The operands must be floats, or have a rounding."
    *batch, queries, width = out.shape
    keys, depth = k.shape[-2:]
    sizes = q.shape[-2:], v.shape[-2:]
    yield sizes == ((queries, depth), (width, keys)), "They must be [M, D], [S, D] and [E, S]."
    yield all(_stretches(n.shape[:-2], tuple(batch)) for n in (q, k, v)), "Batches must broadcast."
    yield op.scores.arity == 1 + len(op.masks), "The scores must take the sums and the masks."
    yield _fit(graph, op.masks, (*batch, queries, keys)), "The masks must broadcast to the scores."
    yield op.finish.arity == 2 + len(op.extras), "The finish must take both sums and the extras."
    yield _fit(graph, op.extras, out.shape), "The extras must broadcast to the result."
    sinks = [op.sinks] if op.sinks else []
    yield _fit(graph, sinks, (*batch, queries, 1)), "The sinks must broadcast to the queries."
    yield not (op.sinks and op.rounding), "Rounded weights must have no sinks."
    band = Band(op.lookahead if isinstance(op.lookahead, int) else None, op.lookbehind)
    yield band.seen(queries, keys).all(), "Each query must see a key."
    yield op.lookbehind is None or not op.parameters, "A window must not depend on a parameter."


@_rule(ir.Gather)
def _gather(op: ir.Gather, out: Node, graph: Graph) -> Clauses:
    x, indices = graph.nodes[op.x], graph.nodes[op.indices]
    yield indices.dtype in (INT32, INT64), "The indices must be int32 or int64."
    yield (
        x.dtype == out.dtype and 0 <= op.axis < x.rank,
        "The type and the axis must be those of x.",
    )
    taken = (*x.shape[: op.axis], *indices.shape, *x.shape[op.axis + 1 :])
    yield out.shape == (indices.shape if op.along else taken), "The indices must give the shape."


@_rule(ir.Pad)
def _pad(op: ir.Pad, out: Node, graph: Graph) -> Clauses:
    x = graph.nodes[op.x]
    yield x.dtype == out.dtype, "The type must stay."
    yield x.rank == out.rank == len(op.before), "Each axis must have its padding."


@_rule(ir.Concat)
def _concat(op: ir.Concat, out: Node, graph: Graph) -> Clauses:
    parts = [graph.nodes[name] for name in op.inputs]
    axis = op.axis
    others = {(n.dtype, n.rank, n.shape[:axis], n.shape[axis + 1 :]) for n in (*parts, out)}
    yield len(others) == 1 and 0 <= axis < out.rank, "The parts must differ only along the axis."
    yield sum(part.shape[axis] for part in parts) == out.shape[axis], "The parts must add up."


@_rule(ir.Append)
def _append(op: ir.Append, out: Node, graph: Graph) -> Clauses:
    state, new = graph.nodes[op.state], graph.nodes[op.new]
    yield _are_alike(state, out) and new.dtype == out.dtype, "The type and the shape must stay."
    others = {node.shape[: op.axis] + node.shape[op.axis + 1 :] for node in (state, new)}
    yield len(others) == 1, "The new part must differ from the state only along the axis."
    yield op.state in graph.inputs.values(), "The state must be an input."
    yield op.out in graph.outputs.values(), "The result must be an output."


@_rule(ir.Transpose, ir.Reshape, ir.Slice, ir.Broadcast, ir.Within, ir.Gapped)
def _alias(op: ir.Alias, out: Node, graph: Graph) -> Clauses:
    x = graph.nodes[op.x]
    yield x.dtype == out.dtype, "The type must stay."
    match op:
        case ir.Transpose(order=order):
            yield sorted(order) == list(range(x.rank)), "The order must name each axis once."
            yield out.shape == tuple(x.shape[axis] for axis in order), "The sizes must follow it."
        case ir.Slice(starts=starts, steps=steps):
            yield x.rank == out.rank == len(starts) == len(steps), "Each axis must have a range."
            for size, count, start, step in zip(x.shape, out.shape, starts, steps, strict=True):
                last = start + (count - 1) * step
                yield 0 <= start < size and 0 <= last < size, "The ranges must lie inside x."
        case ir.Broadcast():
            yield _stretches(x.shape, out.shape), "x must broadcast to the result."
        case _:
            yield x.size == out.size, "The number of elements must stay."


@_rule(ir.Enter)
def _enter(op: ir.Enter, out: Node, graph: Graph) -> Clauses:
    initial = graph.nodes[op.initial]
    yield (initial.dtype, initial.shape) == (out.dtype, out.shape), "The state must stay alike."
    yield out.shape[:1] == (1,) and op.turns >= 1, "There must be turns, and an axis for them."


@_rule(ir.Turn, ir.Collect)
def _in_a_loop(op: ir.Turn | ir.Collect, out: Node, graph: Graph) -> Clauses:
    x, state = graph.nodes[op.x], graph.nodes[op.state]
    loops = (own for own in graph.operators if isinstance(own, ir.Enter) and own.out == op.state)
    turns = next((own.turns for own in loops), 0)
    yield turns, "The state must be that of a loop."
    whole, part = (x, out) if isinstance(op, ir.Turn) else (out, x)
    yield whole.dtype == part.dtype, "The type must stay."
    yield whole.shape == (turns, *part.shape[1:]), "The first axis must count the turns."
    if isinstance(op, ir.Collect):
        yield (x.dtype, x.shape) == (state.dtype, state.shape), "The state must stay alike."


@_rule(ir.Carry)
def _carry(op: ir.Carry, out: Node, graph: Graph) -> Clauses:
    yield 0 <= op.block < len(graph.blocks), "The block must be declared."
    yield _are_alike(graph.nodes[op.initial], out), "The type and the shape must stay."
    yield op.initial not in graph.in_blocks, "It must start with a value from before the block."


@_rule(ir.Leave)
def _leave(op: ir.Leave, out: Node, graph: Graph) -> Clauses:
    yield _are_alike(graph.nodes[op.x], out), "The type and the shape must stay."
    yield len(op.carries) == len(op.nexts), "Each carried value must have a next one."
    for carry, following in zip(op.carries, op.nexts, strict=True):
        yield graph.in_blocks.get(carry) == op.block, "It must carry its own block's values."
        yield _are_alike(graph.nodes[carry], graph.nodes[following]), "They must stay alike."


@_rule(ir.AllReduce, ir.AllGather, ir.Send)
def _exchange(op: ir.Exchange, out: Node, graph: Graph) -> Clauses:
    x = graph.nodes[op.x]
    cards = (graph.cards,) if isinstance(op, ir.AllGather) else ()
    yield (out.dtype, out.shape) == (x.dtype, (*cards, *x.shape)), "The result must be like x."
    if isinstance(op, ir.Send):
        is_last = op.out in graph.outputs.values() and op.out not in graph.in_blocks
        yield is_last, "The result must be an output, and in no block."
    else:
        yield graph.cards > 1, "There must be several cards."


def _are_alike(first: Node, second: Node) -> bool:
    return (first.dtype, first.shape) == (second.dtype, second.shape)
