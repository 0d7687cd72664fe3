"""Lowers launches one after another."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from mlu_bridges.kernel.launch import Launch
from mlu_bridges.lowering.emit import emit
from mlu_bridges.lowering.layout import lay_out
from mlu_bridges.lowering.synchronize import synchronize
from mlu_sim.chip import Chip
from mlu_sim.isa.program import Kernel
from mlu_sim.trace import Region


def lower(launches: Iterable[Launch], chip: Chip) -> Iterator[Kernel]:
    """Their kernels have been through `pipeline`."""
    before: list[Region] = []
    for launch in launches:
        layout = lay_out(launch.kernel, before, chip)
        yield emit(replace(launch, kernel=synchronize(launch.kernel, layout.early)), layout)
        before = list(layout.regions.values())
