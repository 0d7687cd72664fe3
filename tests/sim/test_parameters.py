"""Programs with parameters and stacks, against the same programs written out."""

import numpy as np
import pytest

from mlu_sim.errors import Error
from mlu_sim.execution import Executable
from mlu_sim.isa.text import assemble, disassemble
from mlu_sim.reference.clock import PlainClock
from mlu_sim.reference.machine import run_plainly
from mlu_sim.timing import measure
from mlu_sim.verifier import verify
from support.graphs import floats

TURNS = 3
HEAD = """\
input x, "x", float32, [8, 4]
""" + "".join(
    f'output y{n}, "y{n}", float32, [16, 4], kept=true\nconstant w{n}, "w", float32, [4, 4]\n'
    for n in range(TURNS)
)
# The first `rows` rows of x, times w, go to y from row `place` on.
KERNEL = """\
kernel "{layer}", ["MatMul"], cores=2, useful_macs=16*{rows}{more}
  barrier load
  load wram[0]:float32[4, 4] by [4, 1], {w}[0]:float32[4, 4] by [4, 1] @ [0, 0]
  loop i, ({rows} + 1 - core)/2
    wait load, "free", credit=1
    load nram[0]:float32[1, 4] by [4, 1], x[0]:float32[8, 4] by [4, 1] @ [2*i + core, 0]
    signal load, "loaded"
    wait compute, "loaded"
    matmul nram[64]:float32[1, 4] by [4, 1], nram[0]:float32[1, 4] by [4, 1], \
wram[0]:float32[4, 4] by [4, 1]
    signal compute, "computed"
    wait store, "computed"
    store {y}[16*{place}]:float32[8, 4] by [4, 1] @ [2*i + core, 0], \
nram[64]:float32[1, 4] by [4, 1]
    signal store, "free"
  end
end
"""
BY_TURN = ', by_turn=["layer0", "layer1", "layer2"]'
BOUNDED = f"""\
{HEAD}parameter rows, 1, 8, 8
parameter place, 0, 8, 0
stack w, turn, [w0, w1, w2]
stack y, turn, [y0, y1, y2]
repeat turn, 3
{KERNEL.format(layer="layer0", rows="rows", place="place", w="w", y="y", more=BY_TURN)}end
"""
WEIGHTS = {f"w{n}": floats(4, 4, seed=n) for n in range(TURNS)}
X = floats(8, 4)


def written_out(rows, place):
    kernels = (
        KERNEL.format(layer=f"layer{n}", rows=rows, place=place, w=f"w{n}", y=f"y{n}", more="")
        for n in range(TURNS)
    )
    return assemble(HEAD + "".join(kernels), WEIGHTS)


def test_each_argument_gives_the_values_and_cycles_of_the_program_written_out():
    verified = verify(assemble(BOUNDED, WEIGHTS))
    executable, timing = Executable(verified), measure(verified)
    for rows, place in np.random.default_rng(0).integers((1, 0), 9, (12, 2)).tolist():
        arguments = {"rows": rows, "place": place}
        plain = written_out(rows, place)
        bound = verified.program.with_arguments(arguments)
        timing = measure(verified.with_arguments(arguments), like=timing)
        assert timing.ends == PlainClock(plain).run() == PlainClock(bound).run()
        assert timing.kernels == measure(verify(plain)).kernels
        want = run_plainly(plain, {"x": X})
        for got in (executable.run({"x": X}, arguments=arguments), run_plainly(bound, {"x": X})):
            for name, values in want.items():
                np.testing.assert_allclose(got[name], values, atol=1e-6)
        np.testing.assert_allclose(want["y2"][place:][:rows], X[:rows] @ WEIGHTS["w2"].T, atol=1e-6)


def test_the_text_parses_back():
    program = assemble(BOUNDED, WEIGHTS)
    assert assemble(disassemble(program), WEIGHTS) == program


def test_only_a_parameter_that_shapes_a_kernel_has_it_checked_again():
    verified = verify(assemble(BOUNDED, WEIGHTS))
    assert verified.with_arguments({"place": 3}).traces == verified.traces
    assert verified.with_arguments({"rows": 3}).traces != verified.traces


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("place, 0, 8, 0", "place, 0, 9, 0", "Overflow: a view takes bytes 0 to 272"),
        ("rows, 1, 8, 8", "rows, 1, 9, 9", "stays inside its view"),
        ("rows, 1, 8, 8", "rows, 1, 7, 8", "rows is 8, and has to lie from 1 to 7"),
        ("parameter place", "parameter rows", "a name of its own"),
        ("16*place", "16*(place%2)", "grows evenly"),
        ("useful_macs=16*rows", "useful_macs=16*cols", "'cols' is not defined"),
        ("[w0, w1, w2]", "[w0, w1]", "a turn for each member"),
        ("[w0, w1, w2]", "[w0, w1, w1]", "no stack has twice"),
        ("[w0, w1, w2]", "[w0, w1, x]", "one size and one role"),
        (", w[0]", ", w1[0]", "is called 'w1'"),
        (', "layer2"]', "]", "one name for each turn"),
    ],
)
def test_faults_are_named(old, new, message):
    assert old in BOUNDED
    with pytest.raises(Error, match=message):
        verify(assemble(BOUNDED.replace(old, new), WEIGHTS))


def test_a_run_checks_its_arguments():
    executable = Executable(verify(assemble(BOUNDED, WEIGHTS)))
    with pytest.raises(Error, match="place is 9"):
        executable.run({"x": X}, arguments={"place": 9})


def test_a_kernel_is_reused_only_if_the_arguments_that_shape_it_agree():
    program = assemble(BOUNDED, WEIGHTS)
    like = measure(verify(program))
    moved, shorter = (
        verify(program.with_arguments(arguments), like=like.verified)
        for arguments in ({"place": 3}, {"rows": 3})
    )
    assert moved.traces[0].model is like.verified.traces[0]
    assert measure(shorter, like=like).ends == PlainClock(written_out(3, 0)).run()


def test_a_reused_kernel_has_to_fit_beside_the_other_programs_gsram():
    text = """\
input x, "x", float32, [4]
output y, "y", float32, [4]
scratch dram=0, gsram={}
kernel "k", [], cores=1
  load sram[4000000]:float32[4] by [1], x[0]:float32[4] by [1] @ [0]
end
"""
    like = verify(assemble(text.format(0)))
    with pytest.raises(Error, match="Overflow: a tile takes bytes"):
        verify(assemble(text.format(8_000_000)), like=like)
