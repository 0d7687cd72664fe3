"""No command loses a file, ignores an option or leaves a mess when it is stopped."""

import csv
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from support.commands import lite_mlu_command as command
from support.graphs import MODELS, Net, assert_close, floats, mlp, only, save_with_external_data

PROGRAM = [sys.executable, "-m", "lite_mlu"]


@pytest.fixture(autouse=True)
def a_folder_of_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_with_external_data(mlp(), tmp_path)
    np.savez("data.npz", **mlp().feeds)
    Path("link.npz").symlink_to("data.npz")
    shutil.copytree(MODELS / "digits_int8_paddle", "paddle")
    command("chips", "mlu370", "-o", "chip.toml")
    net = Net()
    net.Conv(
        net.input(floats(1, 3, 2, 2), shape=[1, 3, 2, 2]), np.eye(3, dtype="f")[..., None, None]
    )
    onnx.save(net.model(), "pixels.onnx")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        "run m.onnx --json ./m.onnx",
        "run m.onnx --output y.npz --html m.data",
        "run m.onnx --input x=data.npz --output link.npz",
        "run paddle --trace paddle/params",
        "run m.onnx --json same --html same",
        "run m.onnx --output y.npz --json missing/r.json",
        "compile m.onnx --chip chip.toml --emit graph -o chip.toml",
        "compile m.onnx --emit asm -o data",
        "compile m.onnx --precision int8 --calibration data.npz --save-scales data.npz",
        "sweep m.onnx --vary chip=chip.toml --csv chip.toml",
        "ops m.onnx --json m.onnx",
    ],
)
def test_an_output_never_replaces_another_file_of_the_command(words):
    before = contents()
    command(*words.split(), status=1)
    assert contents() == before


def test_a_program_and_its_constants_can_be_written_again():
    for _ in range(2):
        command("compile", "m.onnx", "--emit", "asm", "-o", "p.asm")
    assert "reads p.asm.npz" in command("sim", "p.asm", "--output", "p.asm.npz", status=1).err


def test_a_file_in_the_place_of_the_journal_is_kept():
    Path("s.csv.journal").write_text("my notes")
    command("sweep", "m.onnx", "--vary", "clusters=1", "--csv", "s.csv", status=1)
    assert Path("s.csv.journal").read_text() == "my notes"


def test_the_mean_applies_to_pixel_arrays_and_is_never_dropped():
    pixels = np.arange(12, dtype=np.uint8).reshape(1, 3, 2, 2)
    words = [
        "run",
        "pixels.onnx",
        "--input",
        "x.npy",
        "--mean",
        ".5",
        "--std",
        ".25",
        "--bgr",
        "--output",
        "y.npz",
    ]
    np.save("x.npy", pixels)
    command(*words)
    assert_close(only(dict(np.load("y.npz"))), np.float32((pixels[:, ::-1] / 255 - 0.5) / 0.25))
    np.save("x.npy", pixels.astype(np.float32))
    assert "--mean" in command(*words, status=1).err


def test_a_calibration_folder_as_people_keep_it():
    greys = {"set/a.png": 10, "set/b.jfif": 20, "far/c.png": 51, "set/.cache/d.png": 255}
    for name, grey in greys.items():
        Path(name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (2, 2), (grey,) * 3).save(name)
    Path("set/labels.txt").touch()
    Path("set/near").symlink_to("../far")
    Path("far/loop").symlink_to("../set")
    words = "--precision int8 --calibration set --calibration-method abs-max --save-scales s.toml"
    assert "3 used, 3 skipped" in command("compile", "pixels.onnx", *words.split()).err
    assert tomllib.loads(Path("s.toml").read_text())["ranges"][0]["high"] == pytest.approx(0.2)


def test_messages_for_files_in_other_forms():
    Path("wide.toml").write_text(Path("chip.toml").read_text(), encoding="utf-16")
    assert "Save it as UTF-8" in command("run", "m.onnx", "--chip", "wide.toml", status=1).err
    Path("photo.heic").write_bytes(b"\0\0\0\x18ftypheic")
    message = command("run", "pixels.onnx", "--input", "photo.heic", status=1).err
    assert "known image" in message and "pickle" not in message


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_behind_standard_output():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*PROGRAM, "chips"], stdout=full, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (
        1,
        b"lite-mlu: Cannot write its output: No space left on device.\n",
    )


def stopped_sweep(words, stop):
    """Returns once the sweep and all its workers have let go of standard error."""
    journal = Path("s.csv.journal")
    with subprocess.Popen([*PROGRAM, *words], stderr=subprocess.PIPE) as sweep:
        while sweep.poll() is None and not journal.exists():
            time.sleep(0.01)
        os.kill(sweep.pid, stop)
        sweep.communicate(timeout=60)
    assert journal.exists()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_worker_no_part_and_no_stale_row(stop):
    Path("s.csv").write_text("earlier")
    batches = ",".join(map(str, range(1, 150)))
    words = (
        f"sweep m.onnx --vary chip=chip.toml --vary batch={batches} --csv s.csv --jobs 2".split()
    )
    stopped_sweep(words, stop)
    assert Path("s.csv").read_text() == "earlier"
    Path("chip.toml").write_text(Path("chip.toml").read_text().replace("307.2", "3"))
    command(*words[:-1], "1")
    rows = csv.DictReader(Path("s.csv").read_text().splitlines())
    assert {row["dram_bytes_per_second"] for row in rows} == {"3000000000.0"}
