import math
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import lite_mlu
from mlu_sim import Error, isa
from mlu_sim.execution import Executable
from mlu_sim.execution.native.dispatcher import dispatcher
from mlu_sim.execution.native.processor import Processor
from mlu_sim.execution.tables.forwarding import forward
from mlu_sim.isa.text import assemble
from mlu_sim.verifier import verify
from support.graphs import (
    ROOT,
    TINY_CHIP,
    Net,
    assert_close,
    check,
    floats,
    mlp,
    only,
    onnxruntime_outputs,
    program_of,
)
from support.programs import DOUBLER, run_instruction, run_text


def step(name, result, *arrays):
    names = ", ".join("abc"[: len(arrays)])
    inputs = ", ".join(f"{{{i + 1}}}" for i in range(len(arrays)))
    return run_instruction(
        f"map {{0}}, [{inputs}], {{{{{names} -> r = {name}({names})}}}}", result, *arrays
    )


def test_a_hand_written_program():
    x = floats(8, 16)
    np.testing.assert_array_equal(only(run_text(DOUBLER, x=x)), x * 2 + 1)


def test_an_edit_changes_the_values():
    x, reversed_rows = (
        floats(8, 16),
        DOUBLER.replace("@ [row, 0]\n    signal load", "@ [6 - row, 0]\n    signal load"),
    )
    expected = x.reshape(4, 2, 16)[::-1].reshape(8, 16) * 2 + 1
    np.testing.assert_array_equal(only(run_text(reversed_rows, x=x)), expected)


def test_a_load_pads_with_its_fill():
    x, shifted = (
        floats(8, 16),
        DOUBLER.replace("@ [row, 0]\n    signal load", "@ [row - 1, 3], fill=5\n    signal load"),
    )
    expected = np.pad(x, [(1, 0), (0, 3)], constant_values=5)[:8, 3:] * 2 + 1
    np.testing.assert_array_equal(only(run_text(shifted, x=x)), expected)


def test_a_tile_that_is_overwritten_in_a_loop_is_not_read_from_its_source():
    twice = DOUBLER.replace("    map nram", "    loop j, 2\n    map nram").replace(
        "1.0)}\n", "1.0)}\n    end\n"
    )
    x = floats(8, 16)
    np.testing.assert_array_equal(only(run_text(twice, x=x)), (x * 2 + 1) * 2 + 1)


@pytest.mark.parametrize(
    ("name", "function"), [("exp", math.exp), ("tanh", math.tanh), ("erf", math.erf)]
)
def test_transcendental_functions_are_accurate(name, function):
    x = np.concatenate(
        [np.linspace(-85, 85, 3001), np.linspace(-2, 2, 4001), [1e-20, -1e-5]]
    ).astype(np.float32)
    np.testing.assert_allclose(
        step(name, np.float32, x), list(map(function, x.tolist())), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("name", "expected"), [("exp", [np.inf, 0]), ("tanh", [1, -1]), ("erf", [1, -1])]
)
def test_transcendental_functions_at_the_extremes(name, expected):
    x = np.float32([np.inf, -np.inf, 1e30, -1e30, np.nan])
    np.testing.assert_array_equal(step(name, np.float32, x), [*expected, *expected, np.nan])


def test_integer_division_never_traps():
    a, b = np.int32([7, -7, 5, -(2**31)]), np.int32([2, 2, 0, -1])
    assert step("div", np.int32, a, b).tolist() == [3, -3, 0, -(2**31)]
    assert step("rem", np.int32, a, b).tolist() == [1, -1, 0, 0]


def test_a_nan_on_either_side_is_the_maximum():
    a, b = np.float32([np.nan, 1, 1]), np.float32([1, np.nan, 2])
    np.testing.assert_array_equal(step("max", np.float32, a, b), [np.nan, np.nan, 2])


@pytest.mark.parametrize("index", [5, -6, 2**62])
def test_a_bad_index_is_an_error_and_reads_nothing_outside(index):
    net = Net()
    net.Gather(floats(5, 20), net.input(np.int64([0, index])), name="lookup")
    with pytest.raises(Error, match="index in 'lookup' is out of range"):
        Executable(verify(program_of(net))).run(net.feeds)


@pytest.mark.parametrize("clusters", [1, 8])
def test_any_number_of_threads_gives_the_same_bits(clusters):
    net = mlp((300, 500, 200), batch=700)
    executable = Executable(verify(program_of(net, overrides={"clusters": clusters})))
    (itinerary,) = executable._cards[0]._route_for({}).legs
    assert itinerary.useful_threads > 1
    alone, *shared = (only(executable.run(net.feeds, threads)) for threads in (1, 2, 3, 8))
    assert all(np.array_equal(alone, result) for result in shared)


@pytest.mark.parametrize("width", [16, 64])
def test_panels_of_either_width_on_any_processor(width, monkeypatch):
    processor = Processor("any", "+avx512f" if width == 64 else "")
    monkeypatch.setattr("mlu_sim.execution.native.product.processor", lambda: processor)
    net = Net()
    x = net.Conv(net.input(floats(2, 6, 9, 9)), floats(150, 3, 3, 3), group=2)
    x = net.MatMul(net.Reshape(x, [2, 49, 150]), net.input(floats(2, 150, 100, seed=1)))
    net.MatMul(x, floats(100, 24))
    check(net)


@pytest.mark.parametrize("columns", [16, 24, 144])
def test_a_fed_filter_with_few_rows_is_right_packed_or_not(columns):
    rows = "nram[0]:float32[2, 7] by [7, 1]"
    filter_ = f"wram[0]:float32[{columns}, 7] by [1, {columns}]"
    sums = f"nram[64]:float32[2, {columns}] by [{columns}, 1]"
    text = f"""
        input x, "x", float32, [2, 7]
        input w, "w", float32, [7, {columns}]
        output y, "y", float32, [2, {columns}]
        kernel "product", [], cores=1
          load {rows}, x[0]:float32[2, 7] by [7, 1] @ [0, 0]
          load {filter_}, w[0]:float32[{columns}, 7] by [1, {columns}] @ [0, 0]
          signal load, a
          wait compute, a
          matmul {sums}, {rows}, {filter_}
          signal compute, b
          wait store, b
          store y[0]:float32[2, {columns}] by [{columns}, 1] @ [0, 0], {sums}
        end
    """
    x, w = floats(2, 7), floats(7, columns, seed=1)
    assert_close(run_text(text, x=x, w=w)["y"], x @ w)


def run_fresh(tmp_path, **environment):
    """The int8 example in a new process, as bytes."""
    models, out = ROOT / "models", tmp_path / "out.npz"
    command = [
        sys.executable,
        "-m",
        "lite_mlu",
        "run",
        models / "digits_int8.onnx",
        "--input",
        models / "digits.npz",
    ]
    subprocess.run(
        [*command, "--output", out], env=os.environ | environment, check=True, capture_output=True
    )
    return only(np.load(out))


def test_a_damaged_or_unwritable_cache_does_no_harm(tmp_path):
    cache = tmp_path / "cache"
    first = run_fresh(tmp_path, LITE_MLU_CACHE=str(cache))
    routines = list(cache.iterdir())
    assert routines
    assert {path.name.split("_")[0] for path in routines} == {"routine", "loop", "tilings"}
    for number, path in enumerate(routines):
        content = path.read_bytes()
        path.write_bytes(content[:100] if number % 2 else content[:-900] + bytes(900))
    assert np.array_equal(run_fresh(tmp_path, LITE_MLU_CACHE=str(cache)), first)
    assert np.array_equal(
        run_fresh(tmp_path, LITE_MLU_CACHE=str(routines[0] / "below a file")), first
    )


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names an x86 processor")
def test_a_processor_without_avx512_gives_the_same_values(tmp_path):
    assert np.array_equal(run_fresh(tmp_path, LITE_MLU_CPU="haswell"), run_fresh(tmp_path))


def test_a_vast_chip_takes_only_the_host_memory_it_uses():
    sizes = dict.fromkeys(("nram_bytes", "wram_bytes", "sram_bytes"), 1 << 32)
    net = mlp()
    model = lite_mlu.load(net.model(), overrides=sizes | {"cores_per_cluster": 64})
    (want,) = onnxruntime_outputs(net.model(), net.feeds)
    assert_close(only(model.run(net.feeds).outputs), want)


HALVES = """
import numpy as np
from support.programs import run_instruction
halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[np.r_[:0x7C02, 0x8000:0xFC02]]
wide = run_instruction("map {0}, [{1}], {{x -> y = copy(x)}}", np.float32, halves[::2])
np.testing.assert_array_equal(wide, halves[::2])
ties = (halves[:-1].astype(np.float32) + halves[1:]) / 2
for x in (ties, np.nextafter(ties, 0), np.float32([65519, 65520, 1e9, -1e-9, np.nan, -np.inf])):
    for part in np.array_split(x, 3):
        narrow = run_instruction("map {0}, [{1}], {{x -> y = copy(x)}}", np.float16, part)
        np.testing.assert_array_equal(narrow, part.astype(np.float16))
"""


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names an x86 processor")
@pytest.mark.parametrize(("name", "message"), [("x86-64", ""), ("pentium9", "LLVM does not know")])
def test_float16_on_an_old_processor_and_a_name_that_is_none(name, message):
    environment = os.environ | {"LITE_MLU_CPU": name, "PYTHONPATH": str(ROOT / "tests")}
    words = [sys.executable, "-W", "ignore", "-c", HALVES]
    done = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == bool(message) and message in done.stderr, done.stderr


def test_scratch_memory_carries_nothing_into_the_next_run():
    copy = """kernel "k", [], cores=1
        barrier load
        load nram[0]:int32[4] by [1], {}[0]:int32[4] by [1] @ [0]
        signal load, a
        wait store, a
        store {}[0]:int32[4] by [1] @ [0], nram[0]:int32[4] by [1]
    end
    """
    head = 'input x, "x", int32, [4]\noutput y, "y", int32, [4]\nscratch dram=16\n'
    text = head + copy.format("dram", "y") + copy.format("x", "dram")
    executable = Executable(verify(assemble(text)))
    for _ in range(2):
        assert not executable.run({"x": np.ones(4, np.int32)})["y"].any()


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_does_not_wait_for_the_layer(threads, monkeypatch):
    net = mlp((64, 64), batch=4096)
    monkeypatch.setattr("mlu_sim.execution.threads._ELEMENTS_AT_ONCE", 1)
    calls, native = [], dispatcher()

    def counted(*arguments):
        calls.append(native(*arguments))
        if interrupts and threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGINT)
        elif interrupts:
            time.sleep(0.001)  # or a helper could finish before the main thread has its turn

    monkeypatch.setattr("mlu_sim.execution.threads.dispatcher", lambda: counted)
    interrupts = False
    executable = Executable(verify(program_of(net, overrides=TINY_CHIP)))
    executable.run(net.feeds, threads)
    whole, interrupts = len(calls), True
    with pytest.raises(KeyboardInterrupt):
        executable.run(net.feeds, threads)
    assert len(calls) - whole < 0.7 * whole


def test_the_host_reads_a_convolutions_filter_where_it_lies_and_writes_its_result_in_place():
    net = Net()
    net.Conv(net.input(floats(1, 4, 6, 6)), floats(8, 4, 3, 3))
    (trace,) = verify(program_of(net)).traces
    skipped = forward(trace.work).skipped
    assert [type(site.work) for site in trace.work if site not in skipped] == [isa.Conv]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.int64, np.bool_])
@pytest.mark.parametrize("shape", [(3, 50), (4, 16), (7, 33), (45, 130), (2, 19, 40)])
def test_transposes_of_any_size_and_type(shape, dtype):
    x = np.random.default_rng(0).integers(-2, 100, shape).astype(dtype)
    net = Net()
    net.Transpose(net.input(x))
    got = only(Executable(verify(program_of(net))).run(net.feeds))
    np.testing.assert_array_equal(got, x.T)
