"""Paddle-Lite's partition config: lines of `op_type[:in1,in2[:out1,out2]]` to keep on the host."""

import os
from collections.abc import Sequence
from pathlib import Path

from lite_mlu.frontends.paddle.program import variable_of
from lite_mlu.network import SourceOp
from lite_mlu.network.options import HostRule
from mlu_sim.errors import Error
from mlu_sim.files import read_text
from mlu_sim.isa.notation import read_lines

_VARIABLES = ("SUBGRAPH_PARTITION_CONFIG_FILE", "SUBGRAPH_CUSTOM_PARTITION_CONFIG_FILE")


def read_host_rules(path: str | os.PathLike[str] | None) -> tuple[HostRule, ...]:
    """From a file, or else from the one that Paddle-Lite's environment variables name."""
    chosen = path or next(filter(None, map(os.environ.get, _VARIABLES)), None)
    return parse_host_rules(read_text(Path(chosen)), str(chosen)) if chosen else ()


def parse_host_rules(text: str, source: str) -> tuple[HostRule, ...]:
    rules = []

    def read(line: str) -> None:
        type_, *lists = (part.strip() for part in line.split(":"))
        if not type_ or len(lists) > 2:
            raise Error("It is not of the form op_type[:in1,in2[:out1,out2]].")
        names = [tuple(filter(None, map(str.strip, part.split(",")))) for part in lists]
        rules.append(HostRule(type=type_, **dict(zip(("inputs", "outputs"), names, strict=False))))

    read_lines(text, source, read)
    return tuple(rules)


def _matches(rule: HostRule, op: SourceOp) -> bool:
    return (
        rule.type in (op.type, op.kind.removeprefix("paddle."))
        and set(rule.inputs) <= set(map(variable_of, op.inputs))
        and set(rule.outputs) <= set(map(variable_of, op.outputs))
    )


def reason_to_hold(rules: Sequence[HostRule], op: SourceOp) -> str | None:
    kept = any(_matches(rule, op) for rule in rules)
    return "The partition config keeps it on the host." if kept else None


def unmatched(rules: Sequence[HostRule], operators: Sequence[SourceOp]) -> list[str]:
    """The lines that keep nothing on the host."""
    idle = (rule for rule in rules if not any(_matches(rule, op) for op in operators))
    return [f"{r.type}:{','.join(r.inputs)}:{','.join(r.outputs)}".rstrip(":") for r in idle]
