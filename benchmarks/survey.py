"""Cycles on random chips: how near the bound, and where more hardware is slower.

    python benchmarks/survey.py [--chips 24] [--seed 0]

The bound is `least_cycles`, so it leaves out the vector unit and an array's empty cells.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import networks
import numpy as np
import onnx

import lite_mlu
from lite_mlu.reports.report import Report
from mlu_bridges.memory.placement import place
from mlu_bridges.select.kernels import kernels_of
from mlu_bridges.tiling.search import Tiler
from mlu_sim.chip import Chip, load_chip

MODELS = Path(__file__).parent.parent / "models"
KIB = 1024
DOUBLED = (
    "clusters",
    "matrix.cols",
    "nram_bytes",
    "wram_bytes",
    "sram_bytes",
    "dram.bytes_per_cycle",
)
NOISE = 0.03
WORST_ROWS = 8


class Work(NamedTuple):
    title: str
    estimate: Callable[[Chip], Report]
    error: Callable[[Chip], float | None] = lambda _: None  # of the search's estimate


class Row(NamedTuple):
    figure: float
    words: str


def random_chip(random: np.random.Generator) -> Chip:
    """From one small core on LPDDR to 256 cores with 8 TB/s. The parts grow loosely together."""
    clusters = round(2 ** random.uniform(0, 6))
    cores = clusters * int(random.choice([1, 2, 4]))
    side = int(random.choice([16, 32, 64, 128]))
    bandwidth = float(np.clip(round(cores * side * 2 ** random.uniform(-3, 0)), 8, 8000))
    overrides = {
        "clusters": clusters,
        "cores_per_cluster": cores // clusters,
        "clock_hz": 1e9,
        "matrix.rows": side,
        "matrix.cols": side,
        "vector.bytes_per_cycle": side * int(random.choice([2, 4, 8])),
        "port.bytes_per_cycle": side * int(random.choice([1, 2])),
        "sram.bytes_per_cycle": side * int(random.choice([2, 4])),
        "nram_bytes": side * KIB * int(random.choice([4, 8, 12])),
        "wram_bytes": side * KIB * int(random.choice([2, 4, 16])),
        "sram_bytes": KIB * int(random.choice([512, 2048, 4096])),
        "dram.kind": "hbm2" if bandwidth > 300 else "lpddr4",
        "dram.bytes_per_cycle": bandwidth,
    }
    return load_chip("mlu370", overrides)


def random_work(random: np.random.Generator, decoder: Path) -> Iterator[Work]:
    def size(low: int, high: int) -> int:
        return round(2 ** random.uniform(np.log2(low), np.log2(high)))

    m, n, k = size(1, 4096), size(512, 8192), size(512, 8192)
    yield _of_model(f"product {m} x {k} x {n}", networks.gemm(m, n, k))
    batch, channels, side = size(1, 16), 8 * size(8, 64), size(14, 112)
    title = f"convolution of {batch} x {channels} x {side}²"
    yield _of_model(title, networks.convolution(batch, channels, side))
    keys = size(1024, 8192)
    queries = int(random.choice([1, keys]))
    proto = networks.attention(16, 4, queries, keys, queries > 1)
    yield _of_model(f"attention of {queries} on {keys}", proto)
    context = size(512, 4096)
    new = int(random.choice([1, context]))
    yield _of_decoder(decoder, context, new)


def _of_model(title: str, proto: onnx.ModelProto) -> Work:
    model = lite_mlu.load(proto)

    def error(chip: Chip) -> float | None:
        alone = model.with_options(chip=chip, grouping=False)
        (build,), tiler = alone.plan({}).builds, Tiler(chip)
        launch, *others = kernels_of(place(build.graph), tiler)
        if others:  # the estimate alone does not know where their tensors lie
            return None
        return tiler.estimated_cycles(launch.kernel) / alone.estimate({}).cycles - 1

    return Work(title, lambda chip: model.with_options(chip=chip).estimate({}), error)


def _of_decoder(folder: Path, context: int, new: int) -> Work:
    def estimate(chip: Chip) -> Report:
        return lite_mlu.estimate_step(lite_mlu.load(folder, chip), context, new)

    return Work(f"decoder step of {new} at {context}", estimate)


def describe(chip: Chip) -> str:
    side, dram = chip.matrix.rows, chip.dram
    return f"{chip.cores} cores of {side}², {dram.bytes_per_cycle:.0f} B a cycle of {dram.kind}"


def losses(work: Work, chip: Chip, cycles: int) -> Iterator[Row]:
    for key in DOUBLED:
        larger = load_chip(chip, {key: 2 * chip.settings()[key]})
        loss = work.estimate(larger).cycles / cycles - 1
        yield Row(loss, f"twice the {key}: {work.title} on {describe(chip)}")


def summarize(title: str, rows: list[Row], form: str) -> None:
    median = statistics.median(row.figure for row in rows)
    print(f"\n{title}: median {median:{form}} of {len(rows)}. The worst:")
    for figure, words in sorted(rows, reverse=True)[:WORST_ROWS]:
        print(f"  {figure:{form}}  {words}")


def survey(chips: int, seed: int, folder: Path) -> None:
    random = np.random.default_rng(seed)
    ratios, errors, steps = [], [], []
    for _ in range(chips):
        chip = random_chip(random)
        for work in random_work(random, folder):
            report, words = work.estimate(chip), f"{work.title} on {describe(chip)}"
            largest = max(report.layers, key=lambda layer: layer.cycles)
            cause = largest.reason or f"Bound by {largest.bound}."
            ratios.append(Row(report.cycles / report.least_cycles, f"{words}. {cause}"))
            print(f"{ratios[-1].figure:5.2f}  {words}", flush=True)
            if (error := work.error(chip)) is not None:
                errors.append(Row(abs(error), words))
            steps += losses(work, chip, report.cycles)
    summarize("Cycles over the bound", ratios, ".2f")
    summarize("Error of the search's estimate against timing", errors, ".1%")
    slower = sorted((row for row in steps if row.figure > NOISE), reverse=True)
    print(f"\nMore hardware is over {NOISE:.0%} slower in {len(slower)} of {len(steps)} steps:")
    for figure, words in slower:
        print(f"  {figure:.1%}  {words}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    config = json.loads((MODELS / "llama-8b" / "config.json").read_text())
    config |= {"num_hidden_layers": 2, "vocab_size": 1024, "torch_dtype": "float16"}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(config))
        survey(args.chips, args.seed, Path(scratch))
