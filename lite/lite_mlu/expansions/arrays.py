"""What is left of Paddle's tensor arrays when planning could not take them apart."""

from typing import NoReturn

from lite_mlu.expansions.emitter import Call, Emitter, expands
from lite_mlu.network.ir import SEQUENCE_WRITE
from mlu_sim.errors import Error


@expands(SEQUENCE_WRITE)
def write(g: Emitter, op: Call) -> NoReturn:
    raise Error(
        "A tensor array can be written only where the shapes of the inputs decide the position, "
        "and in a loop that can be unrolled."
    )
