"""Kernels whose loops and addresses follow a table that an earlier kernel has written."""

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

# Turn t multiplies the first picks[t, 0] rows of x by the filter picks[t, 1].
PROGRAM = """\
input x, "x", float32, [8, 4]
input picks, "picks", int32, [3, 2]
output y, "y", float32, [3, 8, 4]
constant w, "w", float32, [5, 4, 4]
scratch dram=64

repeat turn, 3
  kernel "route", ["Copy"], cores=1
    barrier load
    load nram[256]:int32[2] by [1], picks[8*turn]:int32[2] by [1] @ [0]
    signal load, "loaded"
    wait store, "loaded"
    store dram[8]:int32[2] by [1] @ [0], nram[256]:int32[2] by [1]
  end

  kernel "a", ["MatMul"], cores=2, by_turn=["a", "b", "c"]
    table dram, 8, [4, 0]
    barrier load
    load wram[0]:float32[4, 4] by [4, 1], w[0]:float32[20, 4] by [4, 1] @ [4*entry(1), 0]
    loop i, (entry(0) + 1 - core)/2
      wait load, "free", credit=1
      load nram[0]:float32[1, 4] by [4, 1], x[0]:float32[8, 4] by [4, 1] @ [2*i + core, 0]
      signal load, "loaded"
      wait compute, "loaded"
      matmul nram[64]:float32[1, 4] by [4, 1], nram[0]:float32[1, 4] by [4, 1], \
wram[0]:float32[4, 4] by [4, 1]
      signal compute, "computed"
      wait store, "computed"
      store y[128*turn]:float32[8, 4] by [4, 1] @ [2*i + core, 0], nram[64]:float32[1, 4] by [4, 1]
      signal store, "free"
    end
  end
end
"""
W, X = floats(5, 4, 4), floats(8, 4, seed=1)


def program(text=PROGRAM):
    return assemble(text, {"w": W})


def test_values_and_cycles_follow_what_the_table_holds():
    verified = verify(program())
    executable = Executable(verified)
    for picks in np.random.default_rng(0).integers(0, (9, 5), (10, 3, 2), np.int32):
        want = np.zeros((3, 8, 4), np.float32)
        for turn, (rows, number) in enumerate(picks):
            want[turn, :rows] = X[:rows] @ W[number].T
        feeds = {"x": X, "picks": picks}
        outputs, readings = executable.run_noting(feeds)
        for got in (outputs, run_plainly(verified.program, feeds)):
            np.testing.assert_allclose(got["y"], want, atol=1e-5)
        timing = measure(verified, readings=readings)
        assert timing.ends == PlainClock(verified.program, map(tuple, picks.tolist())).run()
        macs = {kernel.layer: kernel.macs.total() for kernel in timing.kernels}
        assert [macs[layer] for layer in "abc"] == (16 * picks[:, 0]).tolist()
        assert {activity.layer for activity in timing.activities()} == {"route", *"abc"}


def test_without_a_run_the_table_holds_what_is_assumed():
    timing = measure(verify(program()))
    assert timing.assumes_tables
    assert timing.macs.total() == 3 * 4 * 16
    assert timing.ends == PlainClock(program()).run()


def test_the_text_of_a_table_reads_back():
    assert program(disassemble(program())) == program()


def test_entries_that_lead_outside_a_tensor_stop_the_run():
    picks = np.full((3, 2), (9, 0), np.int32)
    with pytest.raises(Error, match="A store stays inside its view"):
        Executable(verify(program())).run({"x": X, "picks": picks})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[4, 0]\n    barrier load", "[4, 0]", "follows a barrier"),
        ("table dram, 8", "table dram, 60", "inside a tensor"),
        ("table dram, 8", "table dram, 6", "whole element"),
        ("table dram, 8", "table y, 8", "its own table"),
        ("8, [4, 0]", "8, []", "at least one entry"),
        ("    table dram, 8, [4, 0]\n", "", "table.* is not defined"),
        ("y[128*turn]", "y[128*entry(1)]", "grows evenly"),
        ("    loop i,", "    table dram, 8, [4, 0]\n    loop i,", "first line"),
        ("entry(0)", "entri(0)", "no function"),
    ],
)
def test_a_misused_table_is_refused(old, new, message):
    assert old in PROGRAM
    with pytest.raises(Error, match=message):
        verify(program(PROGRAM.replace(old, new)))


@pytest.mark.parametrize("is_also_a_count", [False, True])
def test_an_entry_that_picks_a_filter_may_change_or_lead_outside_it(is_also_a_count):
    text = PROGRAM.replace(
        "barrier load\n    load wram", "barrier load\n let pick, entry(1)\n load wram"
    )
    text = text.replace("4*entry(1)", "pick")
    if is_also_a_count:
        text = text.replace("(entry(0) + 1", "(min(entry(1), 8) + 1")
    picking = program(text)
    executable = Executable(verify(picking))
    for picks in ([4, 3, 2], [7, 16, 1], [17, 19, 1], [-1, 5, 1], [2, 3, 4]):
        inputs = {"x": X, "picks": np.int32([[3, pick] for pick in picks])}
        expected = run_plainly(picking, inputs)["y"]
        np.testing.assert_allclose(executable.run(inputs)["y"], expected, atol=1e-5)
