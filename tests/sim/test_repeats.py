"""Kernels that run again and again, and kernels of one form."""

import numpy as np
import pytest

from mlu_sim import Error
from mlu_sim.execution import Executable
from mlu_sim.isa.text import assemble, disassemble
from mlu_sim.reference.clock import PlainClock
from mlu_sim.reference.machine import run_plainly
from mlu_sim.timing import measure
from mlu_sim.verifier import verify
from support.graphs import floats

HEAD = """input x, "x", float32, [6, 4]
output y, "y", float32, [6, 4]
"""
TILE = "nram[0]:float32[4] by [1]"


def kernel(row, factor=2.0):
    return f"""kernel "scale", [], cores=1
        barrier load
        load {TILE}, x[16*({row})]:float32[4] by [1] @ [0]
        signal load, a
        wait compute, a
        map {TILE}, [{TILE}], {{a -> b = mul(a, {factor})}}
        signal compute, b
        wait store, b
        store y[16*({row})]:float32[4] by [1] @ [0], {TILE}
    end
    """


REPEATED = f"{HEAD}repeat i, 2\nrepeat j, 3\n{kernel('3*i + j')}end\nend"


def test_a_repeat_has_the_values_and_the_cycles_of_its_kernels_written_out():
    program = assemble(REPEATED)
    written_out = assemble(HEAD + "".join(map(kernel, range(6))))
    x = floats(6, 4)
    np.testing.assert_array_equal(Executable(verify(program)).run({"x": x})["y"], 2 * x)
    np.testing.assert_array_equal(run_plainly(program, {"x": x})["y"], 2 * x)
    timing = measure(verify(program))
    assert timing.ends == measure(verify(written_out)).ends == PlainClock(program).run()
    assert [len(activity.starts) for activity in timing.activities()] == [6, 6, 6]
    assert assemble(disassemble(program)) == program


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("j, 3", "j, 4", "Overflow: a view takes bytes 0 to 112"),
        ("j, 3", "j, 0", "at least once"),
        ("j, 3", "i, 3", "defined twice"),
        ("3*i + j", "3*i + k", "'k' is not defined"),
        ("3*i + j", "i*j", "grows evenly"),
        ("16*(3*i + j)", "j", "whole elements"),
        ("barrier load", "", "no barrier"),
        ("repeat j, 3", "repeat k, 4000000\nrepeat j, 1", "limit|At most"),
    ],
)
def test_faults_are_named(old, new, message):
    text = REPEATED.replace(old, new) + "\nend" * new.count("\n")
    with pytest.raises(Error, match=message):
        verify(assemble(text))


def test_kernels_of_one_form_keep_their_own_numbers_and_bounds():
    verified = verify(assemble(HEAD + kernel(0, 2.0) + kernel(1, 3.0)))
    assert verified.traces[1].model is verified.traces[0]
    x = floats(6, 4)
    np.testing.assert_array_equal(Executable(verified).run({"x": x})["y"][:2], [2 * x[0], 3 * x[1]])
    with pytest.raises(Error, match="Overflow"):
        verify(assemble(HEAD + kernel(0) + kernel(6)))
