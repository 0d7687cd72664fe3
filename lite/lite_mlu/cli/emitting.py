"""What `--emit` prints."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lite_mlu.cli.flags import EmitFlags
from lite_mlu.cli.progress import clear
from lite_mlu.planning.build import Build
from lite_mlu.planning.plan import HostStep, Plan
from mlu_bridges.graph import Graph
from mlu_bridges.graph.text import print_graph
from mlu_bridges.kernel.text import print_kernel
from mlu_bridges.pins import matches
from mlu_sim.errors import Error
from mlu_sim.files import write_text
from mlu_sim.isa.notation import spell
from mlu_sim.isa.text import disassemble, save_program


def emit(plan: Plan, flags: EmitFlags, output: Path | None) -> None:
    if flags.form == "asm" and output:
        _save_alone(plan, output)
        return
    parts = [_printed(build, flags, plan.arguments) for build in plan.builds]
    if flags.only and not any(parts):
        raise Error(f"No layer on the chip matches {' or '.join(flags.only)}.")
    text = "\n".join(f"# subgraph {number}\n{part}" for number, part in enumerate(parts) if part)
    if output:
        write_text(output, text)
    else:
        clear()
        sys.stdout.write(text)


def _save_alone(plan: Plan, output: Path) -> None:
    on_host = [step for step in plan.steps if isinstance(step, HostStep)]
    if len(plan.builds) != 1 or on_host:
        cause = f" {on_host[0].source} is on the host: {on_host[0].reason}" if on_host else ""
        raise Error(f"Only a model that is one subgraph can stand alone as a program.{cause}")
    save_program(plan.builds[0].program, output)


def _printed(build: Build, flags: EmitFlags, arguments: Mapping[str, int]) -> str:
    if flags.form == "asm":
        return disassemble(build.program.with_arguments(arguments))
    graph = build.compiler.graph_after(build.source, flags.after) if flags.after else build.graph
    is_wanted = _chooser(graph, flags.only or ["*"])
    if flags.form == "kernel":
        launches = (launch for launch in build.launches if is_wanted(launch.layer))
        return "".join(
            f"\n# kernel {spell(own.layer)}\n{print_kernel(own.kernel)}" for own in launches
        )
    return _part_of(graph, is_wanted) if flags.only else print_graph(graph)


def _chooser(graph: Graph, patterns: Sequence[str]) -> Callable[[str], bool]:
    """The body of a block stands for the layers of all its turns."""
    by_turn = graph.layers_by_turn
    return lambda layer: any(
        matches(n, own) for n in by_turn.get(layer, [layer]) for own in patterns
    )


def _part_of(graph: Graph, is_wanted: Callable[[str], bool]) -> str:
    operators = tuple(op for op in graph.operators if is_wanted(op.layer))
    used = {name for op in operators for name in (op.out, *op.reads)}
    nodes = {name: node for name, node in graph.nodes.items() if name in used}
    part = replace(graph, nodes=nodes, operators=operators, inputs={}, outputs={}, blocks=())
    return print_graph(part) if operators else ""
