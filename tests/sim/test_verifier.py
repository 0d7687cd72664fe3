import contextlib
import re
from dataclasses import replace

import pytest

from mlu_sim import Error
from mlu_sim.chip import load_chip
from mlu_sim.isa.text import assemble, disassemble
from mlu_sim.verifier import verify
from support.graphs import TINY_CHIP, mlp, program_of
from support.programs import DOUBLER


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            'wait compute, "loaded"',
            "",
            r"Race on nram: no wait orders(.|\n)*load queue: load(.|\n)*compute queue: map",
        ),
        ('wait store, "computed"', "", "Race on nram"),
        ("credit=1", "credit=2", "Race on nram"),
        ("credit=1", "credit=0", "Deadlock: a wait for 'free'"),
        ('signal compute, "computed"', "", "Deadlock: a wait for 'computed'"),
        ("4*core + 2*i", "2*i", "stores to some bytes twice"),
        ("4*core + 2*i", "3*core + 2*i", "stores to some bytes twice"),
        ("4*core + 2*i", "5*core + 2*i", "A store stays inside its view"),
        ("x[0]:float32[8, 16]", "y[0]:float32[8, 16]", "Race on y"),
        ("store y[0]", "store x[0]", "read-only"),
        ("x[0]:", "x[4]:", "Overflow: a view takes bytes 4 to 516 of x"),
        ("x[0]:float32[8, 16] by [16, 1]", "x[0]:float32[8, 16] by [-16, 1]", "Overflow"),
        ("x[0]:", "z[0]:", "is called 'z'"),
        ("nram[0]", "nram[786400]", "Overflow: a tile takes bytes 786,400 to 786,528 of nram"),
        ("nram[0]", "nram[0 - 64*i]", "Overflow"),
        ("nram[0]", "wram[0]", "belongs in nram"),
        ("load nram[0]", "load nram[128]", "reads nram that nothing wrote"),
        ("map nram[0]", "map nram[4]", "overlaps itself or an operand"),
        ("map nram[0]:float32[2, 16]", "map nram[0]:float32[2, 15]", "shapes do not agree"),
        ("load nram[0]:float32", "load nram[0]:int32", "keeps the type"),
        ("mul(a, 2.0)", "mult(a, 2.0)", "Did you mean 'mul'"),
        ("mul(a, 2.0)", "mul(a)", "takes 2 arguments"),
        ("@ [row, 0]", "@ [rov, 0]", "'rov' is not defined"),
        ("let row", "let i", "defined twice"),
        ("cores=2", "cores=33", "needs 33 cores"),
        ("loop i, 2", "loop i, 900000000", "limit"),
        ("[8, 16]\noutput", "[800000, 160000]\noutput", "too large"),
    ],
)
def test_faults_are_named(old, new, message):
    assert old in DOUBLER
    with pytest.raises(Error, match=message):
        verify(assemble(DOUBLER.replace(old, new)))


def test_a_kernel_needs_a_barrier_to_touch_what_the_one_before_does():
    head, kernel = DOUBLER.split("kernel")
    with pytest.raises(Error, match="no barrier orders"):
        verify(assemble(f"{head}kernel{kernel}kernel{kernel}"))
    fenced = kernel.replace("  loop i", "  barrier load\n  loop i")
    assert len(verify(assemble(f"{head}kernel{kernel}kernel{fenced}")).traces) == 2


def test_cores_agree_on_what_their_cluster_fetches():
    fetch = "load sram[0]:float32[16] by [1], x[0]:float32[128] by [1] @ [row]\nend"
    with pytest.raises(Error, match="cores of a cluster disagree"):
        verify(assemble(DOUBLER.replace("  end", fetch)))


def test_taking_out_any_wait_for_data_is_named_as_a_race():
    program = program_of(mlp((40, 30, 20), batch=50), overrides=TINY_CHIP)
    text, constants = disassemble(program), {name: get() for name, get in program.data.items()}
    # The wait for a queue's last copy covers the copies before it.
    events = re.findall(
        r'(wait \w+, "\w+_full")\n(?=\s*(?:wait compute, "out_free|matmul|store|map))', text
    )
    assert len(set(events)) >= 2
    for event in set(events):
        with pytest.raises(Error, match="Race on"):
            verify(assemble(text.replace(event, ""), constants))


def test_a_program_is_refused_on_a_chip_that_lacks_what_it_uses():
    program = program_of(mlp())
    with pytest.raises(Error, match="mlu370 cannot multiply float32"):
        verify(replace(program, chip=load_chip(overrides={"matrix.rate.float32": 0})))
    with pytest.raises(Error, match="Overflow"):
        verify(replace(program, chip=load_chip(overrides={"wram_bytes": 256})))


PARTLY = """
input x, "x", float32, [8, 8]
output y, "y", float32, [2, 4, 4]
kernel "k", [], cores=2
  load nram[{offset}]:float32[{written}, x[0]:float32[8, 8] by [8, 1] @ [0, 0]
  signal load, "a"
  wait store, "a"
  store y[0]:float32[2, 4, 4] by [16, 4, 1] @ [core, 0, 0], nram[0]:float32[1, 4, 4] by [0, 8, 1]
end
"""


@pytest.mark.parametrize(
    ("offset", "written", "whole"),
    [
        (0, "4, 8] by [8, 1]", True),
        (0, "4, 4] by [1, 8]", True),
        (0, "3, 8] by [8, 1]", False),
        (0, "4, 3] by [8, 1]", False),
        (0, "4, 4] by [8, 2]", False),
        (0, "4, 4 - core] by [8, 1]", False),
        ("4*core", "4, 8] by [8, 1]", False),
    ],
)
def test_each_core_must_have_written_every_byte_that_it_reads(offset, written, whole):
    program = assemble(PARTLY.format(offset=offset, written=written))
    refusal = pytest.raises(Error, match="reads nram that nothing wrote")
    with contextlib.nullcontext() if whole else refusal:
        verify(program)
