import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from mlu_bridges.graph.text import parse_graph
from mlu_bridges.outline import LayerOutline
from support.commands import lite_mlu_command as command
from support.graphs import MODELS, Net, assert_close, floats, integers, only

INT8, FLOAT, DIGITS = (
    MODELS / "digits_int8.onnx",
    MODELS / "digits_float.onnx",
    MODELS / "digits.npz",
)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    (tmp_path / "模型 é").mkdir()
    monkeypatch.chdir(tmp_path / "模型 é")


def report(path="report.json"):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize("model", [INT8, MODELS / "digits_int8_paddle"])
def test_the_example_reads_digits_in_int8(model):
    shown = command("run", model, "--input", DIGITS, "--output", "out.npz", "--json", "report.json")
    guesses = np.load("out.npz")["probabilities"].argmax(1)
    assert np.mean(guesses == np.load(MODELS / "digits_labels.npy")) > 0.95
    assert report()["macs"] == {"int8": 200 * (64 * 64 + 64 * 32 + 32 * 10)}
    assert f"{report()['cycles']:,}" in shown.out and "1 subgraph on mlu370" in shown.out


def test_without_input_the_data_is_seeded_and_it_says_so():
    first, second = (command("run", INT8, "--shape", "image=3,64") for _ in range(2))
    assert "seeded random data" in first.err and "float32[3, 10]" in first.out
    assert first.out == second.out


def test_the_emitted_program_gives_the_models_values_and_cycles():
    options = ["--chip", "mlu220", "--set", "matrix.rows=16", "--set", "matrix.overlap=false"]
    command("run", INT8, *options, "--input", DIGITS, "--output", "run.npz", "--json", "run.json")
    command(
        "compile", INT8, *options, "--shape", "image=200,64", "--emit", "asm", "-o", "digits.asm"
    )
    command(
        "sim",
        "digits.asm",
        "--input",
        DIGITS,
        "--output",
        "sim.npz",
        "--json",
        "sim.json",
        "--html",
        "sim.html",
    )
    np.testing.assert_array_equal(only(np.load("sim.npz")), only(np.load("run.npz")))
    not_in_assembly = dict.fromkeys(vars(LayerOutline()))
    simulated, run = (
        [layer | not_in_assembly for layer in report(name)["layers"]]
        for name in ("sim.json", "run.json")
    )
    assert simulated == run
    assert report("run.json")["chip"]["matrix"]["rows"] == 16


def test_a_model_with_host_operators_cannot_stand_alone():
    refused = command(
        "compile", FLOAT, "--chip", "mlu270", "--emit", "asm", "-o", "a.asm", status=1
    )
    assert "Gemm 'fc1' is on the host" in refused.err


def test_the_emitted_graph_parses():
    assert list(parse_graph(command("compile", INT8, "--emit", "graph").out).outputs) == [
        "probabilities"
    ]


def test_ops():
    assert "The shape must be constant." in command("ops").out
    command("ops", FLOAT, "--chip", "mlu270", "--json", "report.json")
    assert [row["place"] for row in report()[:2]] == ["host", "subgraph 0"]


def test_a_printed_chip_loads_again(tmp_path):
    assert "mlu290" in command("chips").out
    (tmp_path / "mine.toml").write_text(command("chips", "mlu220").out)
    assert "on mine" in command("compile", INT8, "--chip", tmp_path / "mine.toml").out


def test_calibrate_once_and_reuse_the_table():
    how = ["--chip", "mlu270", "--precision", "int8", "--input", DIGITS]
    command(
        "run", FLOAT, *how, "--calibration", DIGITS, "--save-scales", "s.toml", "--output", "a.npz"
    )
    command("run", FLOAT, *how, "--scales", "s.toml", "--output", "b.npz")
    np.testing.assert_array_equal(only(np.load("a.npz")), only(np.load("b.npz")))
    assert (
        "fc1" in command("compare", FLOAT, *how, "--scales", "s.toml", "--layer", "fc2=int16").out
    )


def test_max_error_prints_what_it_cost():
    shown = command(
        "compile", FLOAT, "--precision", "int8", "--calibration", DIGITS, "--max-error", "0.001"
    )
    assert "Widening" in shown.err and "the cycles from" in shown.err and "int16 MACs" in shown.out


def identity_model(*shape):
    net = Net()
    net.Neg(net.Neg(net.input(floats(1, 3, 4, 4), shape=list(shape))))
    onnx.save(net.model(), "m.onnx")


@pytest.mark.parametrize("first_conv", [[], ["--first-conv", "NHWC"], ["--first-conv", "NCHW"]])
def test_an_image_as_input(first_conv):
    identity_model(1, 3, "h", "w")
    pixels = integers(np.uint8, 6, 5, 3)
    Image.fromarray(pixels).save("a=b.PNG")
    normal = ["--mean", "0.4, 0.5, 0.6", "--std", "0.25", "--bgr"]
    command("run", "m.onnx", "--input", "a=b.PNG", *normal, *first_conv, "--output", "out.npz")
    expected = (pixels[..., ::-1] / 255 - [0.4, 0.5, 0.6]) / 0.25
    assert_close(only(np.load("out.npz")), expected.transpose(2, 0, 1)[None].astype(np.float32))


@pytest.mark.parametrize(
    ("declared", "options", "shape"),
    [
        ([1, 3, 8, 7], [], (1, 3, 8, 7)),
        (["n", 8, 7, 1], [], (1, 8, 7, 1)),
        ([1, 3, "h", "w"], ["--size", "4x9"], (1, 3, 4, 9)),
    ],
)
def test_images_are_resized_for_the_model(declared, options, shape):
    identity_model(*declared)
    Image.fromarray(np.full((20, 30), 0x3333, np.uint16)).save("deep.png")
    command("run", "m.onnx", "--input", "x=deep.png", *options, "--output", "out.npz")
    assert_close(only(np.load("out.npz")), np.full(shape, 0.2, np.float32))


def test_a_sequence_among_the_outputs():
    net = Net()
    net.SplitToSequence(net.input(floats(2, 3), shape=[2, 3]))
    onnx.save(net.model(), "m.onnx")
    assert "a sequence of 2" in command("run", "m.onnx", "--output", "out.npz").out
    assert list(np.load("out.npz")) == ["splittosequence0/0", "splittosequence0/1"]


def test_names_stay_text_on_the_terminal_and_in_files():
    net, name = Net(), "[bold]a=b\x1b[2J"
    net.Relu(net.input(floats(2), name), name=name)
    proto = net.model()
    proto.graph.node[0].output[0] = proto.graph.output[0].name = "file"
    onnx.save(proto, "m.onnx")
    np.save("x.npy", floats(2))
    shown = command("run", "m.onnx", "--input", f"{name}=x.npy", "--output", "out.npz")
    assert "[bold]a=b\\x1b[2J" in shown.out
    assert list(np.load("out.npz")) == ["file"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["run", "gone.onnx"], 1, "gone.onnx"),
        (["run", INT8, "--input", "gone.npz"], 1, "gone.npz"),
        (["run", INT8, "--input", INT8], 1, "not a NumPy"),
        (["run", INT8, "--input", f"imgae={DIGITS}"], 1, "Did you mean 'image'"),
        (["run", INT8, "--shape", "image=1,63"], 1, "declares float32[batch, 64]"),
        (["run", INT8, "--shape", "image=-1,64"], 1, "negative"),
        (["run", INT8, "--input", DIGITS, "--shape", "image=1,64"], 1, "does not agree"),
        (["run", INT8, "--set", "clustres=2"], 1, "Did you mean 'clusters'"),
        (["run", INT8, "--output", "no/such/folder.npz"], 1, "Cannot write"),
        (["run", FLOAT, "--precision", "int8"], 1, "--calibration"),
        (["chips", "mlu730"], 1, "mlu370"),
        (["sim", INT8], 1, "digits_int8.onnx"),
        (["run", INT8, "--shape", "1,64"], 2, "NAME=VALUE"),
        (["run", INT8, "--shape", "image=one"], 2, "numbers"),
        (["run", INT8, "--precision", "int4"], 2, "int4"),
        (["compile", INT8, "-o", "model.bin"], 2, ".lmlu"),
    ],
)
def test_mistakes(words, status, message):
    assert message in command(*words, status=status).err


def in_a_process(*words, limit):
    return subprocess.run(
        [sys.executable, "-m", "lite_mlu", *map(str, words)],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(*limit),
        check=False,
    )


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    for cache in ("NUMBA_CACHE_DIR", "LITE_MLU_CACHE"):
        monkeypatch.setenv(cache, str(Path.cwd()))
    command("run", INT8, "--input", DIGITS, "--output", tmp_path / "out.npz")
    before = (tmp_path / "out.npz").read_bytes(), sorted(tmp_path.iterdir())
    done = in_a_process(
        "run",
        INT8,
        "--input",
        DIGITS,
        "--output",
        tmp_path / "out.npz",
        limit=(resource.RLIMIT_FSIZE, (999, 999)),
    )
    assert done.returncode == 1 and "Cannot write" in done.stderr and "Traceback" not in done.stderr
    assert before == ((tmp_path / "out.npz").read_bytes(), sorted(tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "--shape", "image=9000000000,64"], "limit for one tensor"),
        (["run", "--shape", "image=60000000,64"], "memory"),
        (
            ["run", "--shape", "image=3000000,64", "--set", "nram_bytes=1024"],
            "instructions, which is the limit",
        ),
        (["compile", "--set", "clusters=1000000000"], "clusters"),
    ],
)
def test_limits_are_refused_under_a_memory_cap(words, message):
    done = in_a_process(words[0], INT8, *words[1:], limit=(resource.RLIMIT_AS, (4 << 30, 4 << 30)))
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_a_terminal_that_has_only_ascii():
    words, environment = (
        [sys.executable, "-m", "lite_mlu", "compile", INT8],
        os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert (
        b"Cycles" in subprocess.run(words, env=environment, capture_output=True, check=True).stdout
    )


def test_labels_beside_the_inputs_are_ignored():
    np.savez("both.npz", image=floats(2, 64), labels=[1, 2])
    assert "float32[2, 10]" in command("run", INT8, "--input", "both.npz").out


def test_help_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lite_mlu", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and imported.isdisjoint({"numba", "onnx", "numpy"})
