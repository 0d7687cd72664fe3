"""Turns a program, whose variables can be written many times, into a network of values."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from lite_mlu.frontends.paddle import arrays
from lite_mlu.frontends.paddle.program import (
    MAIN_RESULTS,
    REWRITTEN,
    WIRING,
    Block,
    Control,
    PaddleOp,
    PaddleProgram,
    Statement,
    Wiring,
    holds_int8,
)
from lite_mlu.network import Network, SourceOp, checked, distinct
from lite_mlu.network.ir import Body, named_apart
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import INT8, Array
from mlu_sim.errors import Error

Scope: TypeAlias = dict[str, str]  # each variable's latest value
_FAKE_DEQUANTIZERS = ("fake_dequantize_max_abs", "fake_channel_wise_dequantize_max_abs")
_CONTROL_VERSION = 21


def to_network(
    program: PaddleProgram,
    parameters: Mapping[str, Array],
    source: str,
    files: Callable[[], dict[str, bytes]],
) -> Network:
    if not program.inputs:
        raise Error(f"{source} has no inputs. Export an inference model with paddle.jit.save.")
    namer = _Namer(program, parameters)
    scope: Scope = {}
    operators = namer.operators(program.statements, scope)
    labels = distinct(label for label, _ in program.outputs)
    values = _read(scope, (variable for _, variable in program.outputs))
    fetched = dict(zip(labels, values, strict=True))
    constants = {name: Constant.stored(array) for name, array in namer.weights.items()}
    return checked(Network(source, tuple(program.inputs), fetched, constants, operators, files))


def _read(scope: Scope, variables: Iterable[str]) -> tuple[str, ...]:
    return tuple(scope.get(variable, variable) for variable in variables)


def _plain_ops(statements: Iterable[Statement]) -> Iterator[PaddleOp]:
    for statement in statements:
        if isinstance(statement, PaddleOp):
            yield statement
        else:
            yield from _plain_ops(own for block in statement.blocks for own in block.statements)


_WHERE_IT_STANDS = {"op_namescope", "struct_name"}  # which would tell equal layers apart


class _Namer:
    """Each write becomes a value of its own."""

    def __init__(self, program: PaddleProgram, parameters: Mapping[str, Array]) -> None:
        self.weights = dict(parameters)
        self._dialect = program.dialect
        self._writes = Counter([*parameters, *(spec.name for spec in program.inputs)])
        self._dequantized = {
            name
            for op in _plain_ops(program.statements)
            if op.kind in _FAKE_DEQUANTIZERS
            for name in op.inputs.get("X", ())
        }

    def operators(self, statements: Iterable[Statement], scope: Scope) -> tuple[SourceOp, ...]:
        return tuple(op for own in statements for op in self._translated(own, scope))

    def _translated(self, statement: Statement, scope: Scope) -> list[SourceOp]:
        if isinstance(statement, Control):
            return [self._control(statement, scope)]
        if (operands := arrays.operands_of(statement)) is None:
            return [self._plain(statement, scope)]
        inputs = _read(scope, operands)
        return arrays.as_sequence_ops(
            statement, inputs, *self._write(scope, statement.outputs["Out"])
        )

    def _write(self, scope: Scope, variables: Iterable[str]) -> tuple[str, ...]:
        values = []
        for variable in variables:
            self._writes[variable] += 1
            count = self._writes[variable]
            scope[variable] = variable if count == 1 else f"{variable}{REWRITTEN}{count}"
            values.append(scope[variable])
        return tuple(values)

    def _control(self, control: Control, scope: Scope) -> SourceOp:
        inputs = _read(scope, control.inputs)
        bodies = tuple(self._body(block, dict(scope)) for block in control.blocks)
        captured = tuple(dict.fromkeys(name for body in bodies for name in _free_in(body)))
        outputs = self._write(scope, control.outputs)
        return SourceOp(
            next(iter(control.outputs), ""),
            control.type,
            control.kind,
            _CONTROL_VERSION,
            inputs,
            outputs,
            attributes={},
            captured=captured,
            bodies=bodies,
            free=captured,
        )

    def _body(self, block: Block, scope: Scope) -> Body:
        inputs = self._write(scope, block.inputs)
        operators = self.operators(block.statements, scope)
        return Body(inputs, _read(scope, block.outputs), {}, named_apart(operators))

    def _plain(self, op: PaddleOp, scope: Scope) -> SourceOp:
        results = [name for names in op.outputs.values() for name in names]
        steps = _weight_steps(op, self.weights, not self._dequantized.isdisjoint(results))
        wiring = Wiring(
            inputs={slot: len(names) for slot, names in op.inputs.items()},
            outputs={slot: len(names) for slot, names in op.outputs.items()},
            weight_steps=steps,
            halved=frozenset(
                slot for slot, names in op.inputs.items() if f"{names[0]}_fp16" in op.attributes
            ),
            dialect=self._dialect,
        )
        notes = {_steps_attribute(op.inputs[slot][0]) for slot in steps}
        notes |= {f"{op.inputs[slot][0]}_fp16" for slot in wiring.halved}
        notes |= _WHERE_IT_STANDS
        attributes = {name: v for name, v in op.attributes.items() if name not in notes}
        attributes[WIRING] = wiring
        main = [name for slot in MAIN_RESULTS for name in op.outputs.get(slot, ())] + results
        inputs = _read(scope, (name for names in op.inputs.values() for name in names))
        outputs = self._write(scope, results)
        name = next(iter(main), "")
        return SourceOp(name, op.type, f"paddle.{op.kind}", 1, inputs, outputs, attributes)


def _free_in(body: Body) -> list[str]:
    own = {*body.inputs, *(name for op in body.operators for name in op.outputs)}
    reads = (*(name for op in body.operators for name in op.reads), *body.outputs)
    return [name for name in reads if name not in own]


def _steps_attribute(weight: str) -> str:
    """opt renames a weight that it moves to another device, but not the attribute."""
    return f"{weight.partition('/target_trans')[0]}_quant_scale"


def _weight_steps(op: PaddleOp, weights: dict[str, Array], dequantized: bool) -> dict[str, Any]:
    """The slots that hold codes. Codes that sit in a float tensor are moved to an int8 one."""
    steps = {}
    for slot, names in op.inputs.items():
        if len(names) != 1 or names[0] not in weights:
            continue
        array = weights[names[0]]
        if given := op.attributes.get(_steps_attribute(names[0])):
            steps[slot] = np.ravel(given).astype(float).tolist()
        elif dequantized and slot in ("Filter", "Y", "W") and holds_int8(array):
            weights[names[0]] = array.astype(INT8)
            steps[slot] = [1.0]
    return steps
