"""The kernels that one run goes through, where data has filled their tables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlu_sim.trace import Trace
from mlu_sim.verifier import Verified
from mlu_sim.verifier.order import Order


class Course(NamedTuple):
    traces: Sequence[Trace]
    order: Order


def course_of(verified: Verified, readings: Sequence[Trace]) -> Course:
    """Each of the `readings` stands for one run of a kernel with a table, as a kernel by itself."""
    traces, order = list(verified.traces), verified.order
    if not readings:
        return Course(traces, order)
    has_table = np.array([bool(trace.kernel.table) for trace in traces])
    numbers = order.kernels.copy()
    for run, trace in zip(np.flatnonzero(has_table[numbers]), readings, strict=True):
        kernel = trace.kernel
        layer = kernel.by_turn[order.turns[run]] if kernel.by_turn else kernel.layer
        numbers[run] = len(traces)
        traces.append(trace.of_same_form(replace(kernel, layer=layer, by_turn=())))
    used, numbers = np.unique(numbers, return_inverse=True)
    return Course([traces[number] for number in used], Order(numbers, order.turns))
