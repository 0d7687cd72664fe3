"""A product by a stack of constants gets calls for each turn, since its filter is packed ahead."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlu_sim import isa
from mlu_sim.execution.reductions.from_products import as_reductions
from mlu_sim.execution.tables.forwarding import forward
from mlu_sim.isa.operands import Box
from mlu_sim.isa.program import Loop, Program, Stack, Statement
from mlu_sim.trace import Trace


def filters_by_turn(trace: Trace, program: Program) -> dict[str, Stack]:
    """A kernel's stacks of constants, if it would pack one. Otherwise they move with the turn."""
    stacks = constant_stacks(trace, program)
    if not stacks:
        return {}
    sites = as_reductions(trace.work)
    products = [(site, site.work) for site in sites if isinstance(site.work, isa.Product)]
    forwarding = forward(sites)
    filters = (forwarding.source(site, product.w).place for site, product in products)
    is_packed = any(isinstance(w, Box) and w.view.memory in stacks for w in filters)
    return stacks if is_packed else {}


def packs_a_filter(trace: Trace) -> bool:
    return any(isinstance(site.work, isa.Product) for site in as_reductions(trace.work))


def constant_stacks(trace: Trace, program: Program) -> dict[str, Stack]:
    """Those that a kernel reads."""
    read = {box.view.memory for site in trace.work if (box := isa.box_of(site.work))}
    stacks = (stack for stack in program.stacks if stack.memory in read)
    return {stack.memory: stack for stack in stacks if stack.members[0] in program.data}


def in_turn(trace: Trace, stacks: Mapping[str, Stack], turn: int) -> Trace:
    """With that turn's members in the place of the stacks."""
    if not stacks:
        return trace
    kernel = trace.kernel
    members = {memory: stack.members[turn] for memory, stack in stacks.items()}
    layer = kernel.by_turn[turn] if kernel.by_turn else kernel.layer
    return trace.of_same_form(replace(kernel, layer=layer, body=_renamed(kernel.body, members)))


def _renamed(body: Sequence[Statement], members: Mapping[str, str]) -> tuple[Statement, ...]:
    def renamed(statement: Statement) -> Statement:
        match statement:
            case Loop():
                return replace(statement, body=_renamed(statement.body, members))
            case isa.Load(_, box) | isa.Gather(_, box) if box.view.memory in members:
                view = replace(box.view, memory=members[box.view.memory])
                return replace(statement, source=replace(box, view=view))
        return statement

    return tuple(map(renamed, body))
