"""Kernels that differ only in their numbers are one template, which is searched once."""

import functools
from dataclasses import replace

from mlu_bridges.kernel import ir
from mlu_sim.conversion import as_formula
from mlu_sim.formula import Formula
from mlu_sim.isa.notation import Name


@functools.lru_cache(maxsize=256)
def template_of(kernel: ir.Kernel) -> ir.Kernel:
    """A kernel that is not tiled yet, without what cannot change its cycles."""
    tensors = tuple(replace(own, fill=0) if own.fill else own for own in kernel.tensors)
    stages = tuple(_blank(stage, kernel) for stage in kernel.stages)
    return replace(kernel, tensors=tensors, body=stages)


def _blank(stage: ir.Stage, kernel: ir.Kernel) -> ir.Stage:
    if isinstance(stage, ir.Map):
        return replace(stage, function=formula_of(stage, kernel).outline)
    if isinstance(stage, ir.Reduce):
        stage = replace(stage, formula=stage.formula.outline)
    if isinstance(stage, ir.Product):
        x_zero, w_zero = (z if isinstance(z, Name) else 0 for z in (stage.x_zero, stage.w_zero))
        stage = replace(stage, x_zero=x_zero, w_zero=w_zero)
    if isinstance(stage, ir.Accumulating):
        stage = replace(stage, epilogue=stage.epilogue.outline)
    return stage


def formula_of(stage: ir.Map, kernel: ir.Kernel) -> Formula:
    source = kernel.operand[stage.inputs[0] if stage.inputs else stage.out]
    return as_formula(stage.function, source.dtype, kernel.operand[stage.out].dtype)
