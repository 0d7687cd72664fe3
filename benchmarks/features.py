"""Each feature as a whole command, at a usual size and at ten times that."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import networks
import numpy as np
from measuring import HERE, Table, forget_tilings

LLAMA = HERE.parent / "models" / "llama-8b"
# A process starts with its parent's peak of memory, so a small one launches each command.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], capture_output=True, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _commands(folder: Path, scratch: Path) -> dict[str, Callable[[int], str]]:
    """By the scale, which is 1 or 10."""
    resnet, mixture = networks.path_of("resnet18", folder), networks.mixture(scratch / "mixture")
    smollm2 = networks.endless_smollm2(scratch / "smollm2")

    def images(count: int) -> Path:
        np.savez(scratch / "images.npz", **networks.feeds_for("resnet", count))
        return scratch / "images.npz"

    def text(model: object, options: str = "") -> Callable[[int], str]:
        return lambda n: f"generate {model} --prompt Once --new-tokens {16 * n} {options}"

    def designs(count: int) -> str:
        return f"--vary dram.latency={','.join(str(200 + 10 * n) for n in range(count))}"

    exported = f"--precision int8 -o {scratch}/int8.onnx"
    tokenizer = f"--tokenizer {smollm2}/tokenizer.json"
    grid = f"{designs(20)} --vary clusters=2,4,8 --vary matrix.rows=32,64"
    return {
        "ResNet-18, 1 image": lambda n: f"run {resnet} --input {images(n)}",
        "in bfloat16": lambda n: f"run {resnet} --input {images(n)} --precision bfloat16",
        "each layer's error": lambda n: f"compare {resnet} --input {images(n)}",
        "with its page": lambda n: f"run {resnet} --input {images(n)} --html {scratch}/page.html",
        "calibrated on 8, and exported": lambda n: (
            f"compile {resnet} --calibration {images(8 * n)} {exported}"
        ),
        "a sweep of 4 designs": lambda n: (
            f"sweep {resnet} {designs(4 * n)} --csv {scratch}/{n}.csv"
        ),
        "a search of 4 trials": lambda n: (
            f"search {resnet} {grid} --trials {4 * n} --csv {scratch}/search{n}.csv"
        ),
        "SmolLM2, 16 tokens": text(smollm2),
        "in int4": text(smollm2, "--weights int4"),
        "in float8": text(smollm2, "--weights float8"),
        "in MXFP4": text(smollm2, "--weights mxfp4"),
        "pruned to 2:4": text(smollm2, "--sparsity 2:4"),
        "on three cards": text(smollm2, "--tp 3"),
        "8 layers of 16 experts, 16 tokens": text(mixture, tokenizer),
        "an 8B's prompt of 4,096 on 8 cards": lambda n: (
            f"step {LLAMA} --tp 8 --context {4096 * n} --new-tokens {4096 * n}"
        ),
        "serving 100 requests": lambda n: (
            f"serve {LLAMA} --chip h100 --input-tokens 1000 --output-tokens 200 --rate 10 "
            f"--count {100 * n}"
        ),
    }


def _measured(command: str, environment: Mapping[str, str]) -> tuple[str, str]:
    """The memory is that of its largest process."""
    words = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "lite_mlu", *command.split()]
    start = time.perf_counter()
    kibibytes = int(subprocess.check_output(words, env=environment))
    return f"{time.perf_counter() - start:.1f} s", f"{kibibytes * 1024 / 1e6:,.0f} MB"


def features(folder: Path) -> Table:
    """Whole commands on all cores, with no tilings in the cache."""
    yield "Work", "Time", "Peak memory", "Ten times as much", "Peak memory"
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"LITE_MLU_CACHE": cache}
        _measured(f"run {HERE.parent / 'models' / 'digits_int8.onnx'}", environment)
        for name, command in _commands(folder, Path(scratch)).items():
            cells: list[str] = []
            for scale in (1, 10):
                forget_tilings(cache)
                cells += _measured(command(scale), environment)
            yield name, *cells
