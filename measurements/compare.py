"""Prints how far lite-mlu is from the measurements here, and draws docs/cards.png.

Run fit_mlu370.sh first.
"""

import csv
import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from architectures import Tensor, Writer
from matplotlib import pyplot
from onnx import TensorProto, helper

import lite_mlu

HERE = Path(__file__).parent
A100_LAUNCH_SECONDS = 21e-6  # of a call of PyTorch, as LLMCompass's authors give it


class Pair(NamedTuple):
    name: str
    ours: float
    measured: float


def rows_of(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((HERE / name).read_text().splitlines()))


def fit_results(ours: str, measured: str) -> list[Pair]:
    runs = json.loads((HERE / "models" / "fit.json").read_text())["runs"]
    return [Pair(run["network"], run[ours], run[measured]) for run in runs if run[measured]]


def unfitted() -> list[Pair]:
    pairs = []
    for row in rows_of("mlu370.csv"):
        model = lite_mlu.load(HERE / row["model"], "mlu370", {"clusters": int(row["clusters"])})
        report = model.estimate({"x": (int(row["batch"]), *model.shapes()["x"][1:])})
        pairs.append(Pair(row["network"], report.seconds, float(row["ms"]) / 1e3))
    return pairs


def transfers() -> list[Pair]:
    net = Writer("int8")
    model = lite_mlu.load(net.model((), [Tensor(net.emit("Relu", net.decoded("x")), 1)]))
    rows = rows_of("mlu370_transfers.csv")
    reports = (model.estimate({"x": [int(row["input_bytes"])]}) for row in rows)
    both = zip(reports, rows, strict=True)
    return [Pair("inputs", own.to_card_seconds, float(row["ms"]) / 1e3) for own, row in both]


def a100_products() -> list[Pair]:
    a, b, c = (helper.make_tensor_value_info(n, TensorProto.FLOAT16, [None, None]) for n in "abc")
    graph = helper.make_graph([helper.make_node("MatMul", "ab", "c")], "product", [a, b], [c])
    model = lite_mlu.load(helper.make_model(graph), HERE / "a100.toml")
    pairs = []
    for row in rows_of("a100_products.csv"):
        m, n, k = (int(row[size]) for size in "mnk")
        seconds = model.estimate({"a": (m, k), "b": (k, n)}).seconds + A100_LAUNCH_SECONDS
        pairs.append(Pair("products", seconds, float(row["ms"]) / 1e3))
    return pairs


def draw(panels: dict[str, list[Pair]]) -> None:
    figure, plots = pyplot.subplots(1, len(panels), figsize=(9, 4.2), layout="constrained")
    for plot, (title, pairs) in zip(plots, panels.items(), strict=True):
        points = defaultdict(list)
        for pair in pairs:
            points[pair.name].append((pair.measured * 1e3, pair.ours * 1e3))
        ends = np.percentile([pair.measured * 1e3 for pair in pairs], [0, 100]) * [0.6, 1.6]
        plot.fill_between(ends, 0.8 * ends, 1.2 * ends, color="0.9", label="within 20%")
        for (name, own), marker in zip(points.items(), "os^Dv<>P", strict=False):
            plot.loglog(*np.transpose(own), marker, markersize=4, label=name)
        plot.set(title=title, xlabel="measured, ms", ylabel="predicted, ms")
        plot.legend(loc="upper left", fontsize="small")
    figure.savefig(HERE.parent / "docs" / "cards.png", dpi=100)


def main() -> None:
    predicted, a100 = fit_results("predicted_seconds", "measured_seconds"), a100_products()
    comparisons = {
        "mlu370-s4, fitted": fit_results("fitted_seconds", "measured_seconds"),
        "mlu370-s4, each network left out": predicted,
        "mlu370-s4, watts": fit_results("fitted_watts", "measured_watts"),
        "mlu370": unfitted(),
        "transfers": transfers(),
        "A100": a100,
    }
    print("| Comparison | Runs | Median | Mean | Nine in ten | Worst |\n|---|---|---|---|---|---|")
    for name, pairs in comparisons.items():
        errors = [abs(pair.ours / pair.measured - 1) for pair in pairs]
        figures = np.median(errors), np.mean(errors), np.quantile(errors, 0.9), max(errors)
        print(f"| {name} | {len(pairs)} | {' | '.join(f'{own:.0%}' for own in figures)} |")
    draw({"MLU370, each network left out of the fit": predicted, "A100, nothing fitted": a100})


if __name__ == "__main__":
    main()
