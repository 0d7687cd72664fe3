"""Times one well-formed kernel by itself."""

from mlu_sim.timing.prices import Prices
from mlu_sim.timing.streams import played
from mlu_sim.trace import Trace


def isolated_cycles(trace: Trace) -> int:
    """On an idle chip."""
    return played(Prices(trace, trace.chip), None, None).cycles
