"""Recognizes a product, maps, a softmax along the last axis, and a second product."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlu_bridges.graph import Map, MatMul, Operator, Reduce, Reshape
from mlu_bridges.passes.attention.batches import Framed
from mlu_bridges.passes.attention.rounding import Rounding, rounding_in
from mlu_bridges.passes.rewriting import Rewriter
from mlu_sim.dtypes import FLOAT_CODES, is_float
from mlu_sim.formula import Formula, Ref, Step, Term, apply
from mlu_sim.isa.notation import Name

_LONGEST_CHAIN = 8


class Pattern(NamedTuple):
    operators: Sequence[Operator]  # in order
    match: MatMul  # of queries and keys
    scores: Formula
    masks: Sequence[Framed]
    mix: MatMul  # of weights and values
    finish: Formula
    extras: Sequence[Framed]
    rounding: Rounding | None  # if the products are in integers


class _Softmax(NamedTuple):
    peak: Reduce
    powers: Map
    total: Reduce
    weights: Map


def pattern_ending_in(mix: MatMul, graph: Rewriter) -> Pattern | None:
    after: list[Operator] = []
    weights = graph.producers.get(mix.x)
    while isinstance(weights, Reshape) and _keeps_matrix(weights, graph):
        after.insert(0, weights)
        weights = graph.producers.get(weights.x)
    softmax = _softmax(weights, graph) if isinstance(weights, Map) else None
    before = _from_product(softmax.peak.inputs[0], graph, _LONGEST_CHAIN) if softmax else None
    if not (softmax and before and isinstance(match := before[0], MatMul)):
        return None
    if (
        match.is_packed
        or mix.is_packed
        or graph.nodes[mix.x].shape[:-1] != graph.nodes[mix.out].shape[:-1]
    ):
        return None
    if any(graph.nodes[op.x].dtype in FLOAT_CODES for op in (match, mix)):
        return None  # a running softmax would round other weights than the model does
    operators = [*before, *softmax, *after, mix]
    scores, masks = _scores(match, before[1:], graph)
    are_floats = {is_float(graph.nodes[op.x].dtype) for op in (match, mix)}
    if are_floats == {True} and _mixes_like_a_quotient(softmax.weights, softmax.total, graph):
        return Pattern(operators, match, scores, masks, mix, *_finish(softmax, mix, graph), None)
    if are_floats != {False} or not (rounding := _rounding(softmax, (match, mix))):
        return None
    finish = Formula.of(lambda sums, _, *extras: mix.epilogue(sums, *extras), 2 + len(mix.extras))
    return Pattern(
        operators, match, scores, masks, mix, finish, _framed(mix.extras, mix, graph), rounding
    )


def _rounding(softmax: _Softmax, products: Sequence[MatMul]) -> Rounding | None:
    weights, zeros = softmax.weights, [zero for op in products for zero in (op.x_zero, op.w_zero)]
    if any(op.most_terms for op in products) or any(isinstance(zero, Name) for zero in zeros):
        return None
    is_quotient = weights.inputs == (softmax.powers.out, softmax.total.out)
    return (
        rounding_in(weights.function)
        if is_quotient and isinstance(weights.function, Formula)
        else None
    )


def _keeps_matrix(op: Reshape, graph: Rewriter) -> bool:
    return graph.nodes[op.x].shape[-2:] == graph.nodes[op.out].shape[-2:]


def _softmax(weights: Map, graph: Rewriter) -> _Softmax | None:
    sources = map(graph.producers.get, weights.inputs)
    total = next((op for op in sources if _reduces_rows(op, "add", graph)), None)
    if not isinstance(total, Reduce):
        return None
    powers = graph.producers.get(total.inputs[0])
    if not (isinstance(powers, Map) and isinstance(powers.function, Formula)):
        return None
    subtraction, *rest = powers.function.steps
    if subtraction != Step("sub", (Ref(0), Ref(1))) or _chain(powers.function, rest) != ["exp"]:
        return None
    peak = graph.producers.get(powers.inputs[1])
    if not (isinstance(peak, Reduce) and _reduces_rows(peak, "max", graph)):
        return None
    return _Softmax(peak, powers, total, weights) if peak.inputs == powers.inputs[:1] else None


def _reduces_rows(op: Operator | None, kind: str, graph: Rewriter) -> bool:
    if not isinstance(op, Reduce) or (op.kind, op.axes) != (kind, (graph.nodes[op.out].rank - 1,)):
        return False
    formulas = op.formula, op.epilogue
    return all(own.arity == 1 and _chain(own, own.steps) == [] for own in formulas)


def _chain(formula: Formula, steps: Sequence[Step]) -> list[str] | None:
    """What the last steps do besides rounding, if each takes only the result before it."""
    first = formula.arity + len(formula.steps) - len(steps)
    if any(step.args != (Ref(number - 1),) for number, step in enumerate(steps, first)):
        return None
    return [step.op for step in steps if not _only_rounds(step)]


def _only_rounds(step: Step) -> bool:
    return step.op == "copy" or (step.dtype is not None and is_float(step.dtype))


class _Is(enum.Enum):
    """What a value in the formula of the weights is."""

    POWER = enum.auto()
    TOTAL = enum.auto()
    WEIGHT = enum.auto()  # their quotient, or something that is linear in it along a row
    ROW = enum.auto()  # the same along a row
    ZERO = enum.auto()


def _mixes_like_a_quotient(weights: Map, total: Reduce, graph: Rewriter) -> bool:
    """Whether the formula can wait until the powers have been multiplied by the values."""
    formula = weights.function
    softmax = total.inputs[0], total.out
    others = [graph.nodes[name] for name in weights.inputs if name not in softmax]
    if not isinstance(formula, Formula) or any(own.shape[-1:] > (1,) for own in others):
        return False
    if graph.nodes[weights.out].shape != graph.nodes[total.inputs[0]].shape:
        return False
    return _kinds_in(weights, total)[-1] is _Is.WEIGHT


def _kinds_in(weights: Map, total: Reduce) -> list[_Is | None]:
    """Of its inputs, and then of the result of each step."""
    assert isinstance(weights.function, Formula)
    known = {total.inputs[0]: _Is.POWER, total.out: _Is.TOTAL}
    kinds: list[_Is | None] = [known.get(name, _Is.ROW) for name in weights.inputs]
    for step in weights.function.steps:
        args = [
            kinds[arg.position] if isinstance(arg, Ref) else _Is.ROW if arg else _Is.ZERO
            for arg in step.args
        ]
        kinds.append(_result_of(step, args))
    return kinds


def _result_of(step: Step, args: Sequence[_Is | None]) -> _Is | None:
    by_row = _Is.ROW, _Is.ZERO
    if _only_rounds(step):
        return args[0]
    if all(arg in by_row for arg in args):
        return _Is.ROW
    match step.op, args:
        case "div", [_Is.POWER, _Is.TOTAL]:
            return _Is.WEIGHT
        case "mul", [_Is.WEIGHT, _Is.ROW] | [_Is.ROW, _Is.WEIGHT]:
            return _Is.WEIGHT
        case "eq", [_Is.WEIGHT, _Is.WEIGHT] if step.args[0] == step.args[1]:
            return _Is.ROW  # a row of weights is NaN throughout, or nowhere
        case "select", [_Is.ROW | _Is.ZERO, _Is.WEIGHT | _Is.ZERO, _Is.WEIGHT | _Is.ZERO]:
            return _Is.WEIGHT
    return None


def _from_product(name: Name, graph: Rewriter, most: int) -> list[Operator] | None:
    """The product behind a tensor, and the maps and reshapes since."""
    op = graph.producers.get(name)
    if isinstance(op, MatMul):
        return [op]
    sources: Sequence[Name] = []
    if isinstance(op, Reshape) and _keeps_matrix(op, graph):
        sources = [op.x]
    if isinstance(op, Map) and isinstance(op.function, Formula):
        sources = [own for own in op.inputs if graph.nodes[own].shape == graph.nodes[name].shape]
    for source in sources if most else ():
        if op and (chain := _from_product(source, graph, most - 1)):
            return [*chain, op]
    return None


def _framed(names: Sequence[Name], op: Operator, graph: Rewriter) -> list[Framed]:
    return [Framed(name, graph.nodes[op.out].shape[:-2]) for name in names]


def _scores(
    match: MatMul, chain: Sequence[Operator], graph: Rewriter
) -> tuple[Formula, list[Framed]]:
    masks = _framed(match.extras, match, graph)
    for earlier, op in zip([match, *chain], chain, strict=False):
        masks += _framed([name for name in op.reads if name != earlier.out], op, graph)

    def scores(sums: Term, *others: Term) -> Term:
        rest = iter(others)
        value = match.epilogue(sums, *(next(rest) for _ in match.extras))
        for earlier, op in zip([match, *chain], chain, strict=False):
            if isinstance(op, Map) and isinstance(op.function, Formula):
                value = value.cast(graph.nodes[earlier.out].dtype)
                value = op.function(*(value if n == earlier.out else next(rest) for n in op.inputs))
        return value.cast(graph.nodes[[match, *chain][-1].out].dtype)

    return Formula.of(scores, 1 + len(masks)), masks


def _finish(softmax: _Softmax, mix: MatMul, graph: Rewriter) -> tuple[Formula, list[Framed]]:
    weights = softmax.weights
    rows = [name for name in weights.inputs if name not in (softmax.powers.out, softmax.total.out)]

    def finish(mixed: Term, total: Term, *others: Term) -> Term:
        known = dict(zip(rows, others, strict=False))
        known |= {softmax.powers.out: mixed, softmax.total.out: total}
        quotient = _after_mixing(softmax, known)
        return mix.epilogue(quotient, *others[len(rows) :])

    extras = _framed(rows, weights, graph) + _framed(mix.extras, mix, graph)
    return Formula.of(finish, 2 + len(extras)), extras


def _after_mixing(softmax: _Softmax, known: Mapping[Name, Term]) -> Term:
    """The formula of the weights, applied to the sums of powers times values.

    A NaN among the values reaches those sums, so a test for NaN weights has to look at the total.
    """
    formula, kinds = softmax.weights.function, _kinds_in(softmax.weights, softmax.total)
    assert isinstance(formula, Formula)
    mixed, total = known[softmax.powers.out], known[softmax.total.out]
    terms = [known[name] for name in softmax.weights.inputs]
    for step, kind in zip(formula.steps, kinds[formula.arity :], strict=True):
        args = [terms[arg.position] if isinstance(arg, Ref) else arg for arg in step.args]
        match step.op, step.args[0]:
            case "eq", Ref(position) if kinds[position] is _Is.WEIGHT:
                terms.append(total > 0.0)
                continue
            case "select", _ if kind is _Is.WEIGHT:
                unweighted = apply("select", total >= 0.0, mixed * 0.0, 0.0)
                args[1:] = [arg if isinstance(arg, Term) else unweighted for arg in args[1:]]
        terms.append(total.tape.record(step.op, args, step.dtype))
    return terms[-1]
