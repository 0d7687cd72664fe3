"""Times lite-mlu beside its peers, and prints Markdown tables.

uv run --group models python benchmarks/run.py [SECTION ...] [--models FOLDER]
"""

import argparse
import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import networks
import numpy as np
import onnx
import onnxruntime
from features import features
from generation import generation
from measuring import HERE, Table, forget_tilings, in_a_new_process, ms, peer, race, seconds
from token_loop import peak_megabytes

import lite_mlu
from lite_mlu.data.feeds import random_feeds
from mlu_sim.dtypes import Array


def session(path: Path, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry(
        "session.intra_op.allow_spinning", "0"
    )  # it would hold our cores
    return onnxruntime.InferenceSession(path, options)


def run_row(path: Path, feeds: dict[str, Array], threads: int, precision: str) -> list[str]:
    os.environ["LITE_MLU_THREADS"] = str(threads)
    model = lite_mlu.load(path, precision=precision)
    peer = session(path, threads)
    ours, theirs = race(lambda: model.run(feeds), lambda: peer.run(None, feeds), rounds=50)
    del os.environ["LITE_MLU_THREADS"]
    return [ms(ours), ms(theirs), f"{ours / theirs:.2f}"]


def runs(folder: Path) -> Table:
    """A run of a built model. onnxruntime runs the same file."""
    cores = os.cpu_count() or 1
    yield "Model", "1 thread", "onnxruntime", "Ratio", f"{cores} threads", "onnxruntime", "Ratio"
    fed = {name: networks.feeds_for(name) for name in networks.NAMES}
    fed |= {own.parent.name: dict(np.load(own)) for own in sorted(folder.glob("*/feeds.npz"))}
    works = [(name, "model") for name in fed] + [("resnet50", "bfloat16"), ("minilm", "bfloat16")]
    for name, precision in works:
        path = networks.path_of(name, folder)
        one, every = (run_row(path, fed[name], threads, precision) for threads in (1, cores))
        yield name if precision == "model" else f"{name} in {precision}", *one, *every


@contextlib.contextmanager
def _cache_of_its_own() -> Iterator[str]:
    """For the processes that start meanwhile."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LITE_MLU_CACHE"] = cache
        yield cache
        del os.environ["LITE_MLU_CACHE"]


def _build(path: Path, name: str, batch: int) -> tuple[float, float]:
    feeds = networks.feeds_for(name, batch)
    lite_mlu.load(networks.gemm(8, 8, 8)).estimate()  # imports are not the build
    session(path, 1).run(None, feeds)  # nor is reading the file from the disk
    ours = seconds(lambda: lite_mlu.load(path).estimate({n: x.shape for n, x in feeds.items()}))
    return ours, seconds(lambda: session(path, 1).run(None, feeds))


def builds(folder: Path) -> Table:
    """From the file to a cycle report, against onnxruntime opening and running the same file."""
    yield (
        "Model",
        "Batch",
        "onnxruntime",
        "First build",
        "Ratio",
        "With its tilings cached",
        "Ratio",
    )
    points = [("resnet18", 1), ("resnet50", 1), ("minilm", 1), ("resnet50-int8", 48)]
    with _cache_of_its_own() as cache:
        for name, batch in points:
            build = functools.partial(_build, networks.path_of(name, folder), name, batch)
            rounds = []
            for _ in range(5):
                forget_tilings(cache)
                first, theirs = in_a_new_process(build)
                again, _ = in_a_new_process(build)
                rounds.append((theirs, first, again))
            theirs, *ours = np.median(rounds, axis=0)
            cells = (cell for own in ours for cell in (ms(own), f"{own / theirs:.1f}"))
            yield name, batch, ms(theirs), *cells


def _footprint(path: Path, batch: int) -> tuple[float, float, float]:
    os.environ["LITE_MLU_THREADS"] = "1"
    feeds, model = networks.feeds_for("resnet", batch), lite_mlu.load(path)
    first, (later,) = seconds(lambda: model.run(feeds)), race(lambda: model.run(feeds), rounds=5)
    return first, later, peak_megabytes()


def _estimate_decoder(config: dict[str, Any], weights: str, prompt: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        model = functools.partial(lite_mlu.load, folder, weights=weights)
        taken = seconds(lambda: lite_mlu.estimate_generation(model(), prompt, 128))
    return taken, peak_megabytes()


def decoders(_: Path) -> Table:
    """From a config.json to the cycles of a prompt and of a token."""
    yield "Model", "Weights", "Prompt", "Time", "Ratio to the first", "Peak memory"
    configs = (HERE.parent / "models" / own / "config.json" for own in ("llama-8b", "deepseek-v3"))
    small, mixture = (json.loads(path.read_text()) for path in configs)
    large = small | {"hidden_size": 8192, "intermediate_size": 28672}
    large |= {"num_hidden_layers": 80, "num_attention_heads": 64}
    largest = small | {"hidden_size": 16384, "intermediate_size": 53248}
    largest |= {"num_hidden_layers": 126, "num_attention_heads": 128}
    points = [
        ("8B", small, "model", 4096),
        ("8B", small, "int4", 4096),
        ("8B", small, "model", 131072),
        ("70B", large, "int4", 1024),
        ("405B", largest, "model", 4096),
        ("DeepSeek-V3", mixture, "model", 4096),
    ]
    with _cache_of_its_own() as cache:

        def first_time(config: dict[str, Any], weights: str, prompt: int) -> tuple[float, float]:
            forget_tilings(cache)
            return in_a_new_process(_estimate_decoder, config, weights, prompt)

        rounds = [[first_time(*work) for _, *work in points] for _ in range(5)]
    medians = np.median(rounds, axis=0)
    for (name, _, weights, prompt), (taken, megabytes) in zip(points, medians, strict=True):
        ratio = f"{taken / medians[0, 0]:.2f}"
        yield name, weights, prompt, f"{taken:.2f} s", ratio, f"{megabytes:,.0f} MB"


def _token_loop(side: str, path: Path) -> dict[str, float]:
    command = [sys.executable, str(HERE / "token_loop.py"), side, str(path)]
    return dict(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))


def tokens(folder: Path) -> Table:
    """SmolLM2-135M in a loop of runs, on one thread. onnxruntime runs the same file."""
    yield "Model", "A token", "onnxruntime", "Ratio", "Peak memory", "onnxruntime", "Ratio"
    for name in ("smollm2", "smollm2-int4"):
        path = networks.path_of(name, folder)
        ours, theirs = (_token_loop(side, path) for side in ("lite-mlu", "onnxruntime"))
        ratio = {key: f"{ours[key] / theirs[key]:.2f}" for key in ours}
        times = (ms(own["seconds"]) for own in (ours, theirs))
        memories = (f"{own['megabytes']:,.0f} MB" for own in (ours, theirs))
        yield name, *times, ratio["seconds"], *memories, ratio["megabytes"]


def scaling(folder: Path) -> Table:
    """Ten times the batch and ten times the layers, on one thread."""
    yield "Model", "Batch", "First run, with its build", "Later runs", "Peak memory"
    with tempfile.TemporaryDirectory() as scratch:
        deep = Path(scratch, "deep.onnx")
        onnx.save(networks.resnet((23, 22, 22, 22), bottleneck=False), deep)
        small, large = (networks.path_of(name, folder) for name in ("resnet18", "resnet50"))
        points = [
            ("resnet50", large, 1),
            ("resnet50", large, 10),
            ("resnet18", small, 1),
            ("resnet180", deep, 1),
        ]
        for name, path, batch in points:
            in_a_new_process(_footprint, path, batch)  # fills the cache of kernels
            first, later, megabytes = in_a_new_process(_footprint, path, batch)
            yield name, batch, ms(first), ms(later), f"{megabytes:,.0f} MB"


def startup(folder: Path) -> Table:
    """Whole commands: the README's example, and ResNet-50 with and without its report's page."""
    yield "Command", "Caches", "Time"
    example = ["run", str(HERE.parent / "models" / "digits_int8.onnx")]
    resnet = ["run", str(networks.path_of("resnet50", folder))]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
        caches = {"PYTHONPYCACHEPREFIX": scratch, "LITE_MLU_CACHE": cache}
        environment = os.environ | caches | {"PYTHONDONTWRITEBYTECODE": ""}
        run = functools.partial(subprocess.run, env=environment, capture_output=True, check=True)

        def taken(words: Sequence[str], rounds: int = 1) -> str:
            (best,) = race(lambda: run([sys.executable, "-m", "lite_mlu", *words]), rounds=rounds)
            return f"{best:.1f} s"

        yield "the example", "empty, and no package has its bytecode", taken(example)
        shutil.rmtree(cache)
        yield "the example", "empty, as after `pip install`", taken(example)
        yield "the example", "warm", taken(example, rounds=5)
        yield "ResNet-50", "warm", taken(resnet, rounds=5)
        with_page = [*resnet, "--html", f"{scratch}/page.html"]
        yield "ResNet-50 with `--html`", "no tilings for the chips that it tries", taken(with_page)
        yield "ResNet-50 with `--html`", "warm", taken(with_page, rounds=3)


def _simulate_gemm(sizes: tuple[int, int, int]) -> tuple[float, int]:
    proto, start = networks.gemm(*sizes), time.perf_counter()
    model = lite_mlu.load(proto, "systolic")
    report = model.run(random_feeds(model.inputs, model.shapes())).report
    return time.perf_counter() - start, report.layers[0].matrix_cycles


def scalesim(_: Path) -> Table:
    """Three of ResNet-18's layers as GEMMs on a 32 x 32 array. Only lite-mlu gives values."""
    yield "M x N x K", "lite-mlu", "SCALE-Sim", "Speed-up", "Cycles", "SCALE-Sim's, counted from 0"
    for sizes in [(3136, 64, 576), (784, 128, 1152), (196, 256, 2304)]:
        _simulate_gemm((8, 24, 40))  # imports and kernels are not the layer
        (ours, cycles), theirs = (
            _simulate_gemm(sizes),
            peer("run_scalesim.py", ["scalesim==3.0.0", "numpy<2.4"], *sizes),
        )
        times = ms(ours), ms(theirs["seconds"]), f"{theirs['seconds'] / ours:,.0f}"
        yield " x ".join(map(str, sizes)), *times, f"{cycles:,}", f"{theirs['cycles']:,}"


def zigzag(folder: Path) -> Table:
    """ResNet-18: ZigZag maps one design, and lite-mlu estimates one and sweeps a hundred."""
    yield "Work", "Time", "Ratio to ZigZag"
    path, theirs = (
        networks.path_of("resnet18", folder),
        peer("run_zigzag.py", ["zigzag-dse==3.10.0"])["seconds"],
    )
    grid = {
        "clusters": [1, 2, 4, 8, 16],
        "matrix.rows": [16, 32, 64, 128],
        "dram.bytes_per_cycle": [32, 64, 128, 256, 512],
    }
    times = {
        "ZigZag, one design": theirs,
        "lite-mlu, one design": in_a_new_process(_build, path, "resnet18", 1)[0],
        "lite-mlu, 100 designs on all cores": seconds(
            lambda: lite_mlu.sweep(lite_mlu.load(path), grid)
        ),
    }
    for work, taken in times.items():
        yield work, f"{taken:.1f} s", f"{taken / theirs:.3f}"


def main() -> None:
    ours = runs, builds, scaling, decoders, tokens, generation, features, startup
    sections = {section.__name__: section for section in (*ours, scalesim, zigzag)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(sections)}")
    parser.add_argument(
        "--models", type=Path, default=HERE / "models", help="where NAME/model.onnx is or goes"
    )
    arguments = parser.parse_args()
    for name in arguments.sections or sections:
        rows = sections[name](arguments.models)
        headings = next(rows)
        print(f"\n{sections[name].__doc__}\n")
        print(f"| {' | '.join(map(str, headings))} |\n{'|---' * len(headings)}|")
        for row in rows:
            print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
