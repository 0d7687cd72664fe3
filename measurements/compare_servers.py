"""Prints how far a100 and h100 are from the measurements in servers/. Run fit_servers.sh first."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from lite_mlu.fitting.measurements import Measurement, read_measurements
from lite_mlu.fitting.trials import Bench
from mlu_sim.chip import load_chip

HERE = Path(__file__).parent
FILES = "products", "attention_steps", "attention_prompts", "experts", "all_reduce", "nccl"
PARTLY_FITTED = "products", "attention_steps", "all_reduce", "serving"


def _sizes(row: Measurement) -> dict[str, object]:
    return {key: value for key, value in vars(row.work).items() if key != "model"}


def kind_of(row: Measurement, fitted: list[Measurement]) -> str:
    if any(_sizes(row) == _sizes(own) for own in fitted):
        return "fitted"
    is_narrow = getattr(row.work, "dtype", "bfloat16") != "bfloat16"
    return "predicted, in 8 or 4 bits" if is_narrow else "predicted"


def compare(card: str, name: str) -> None:
    bench, chip, subset = Bench(), load_chip(card), HERE / "models" / f"{name}.csv"
    fitted = read_measurements(subset, card) if name in PARTLY_FITTED else []
    ratios = defaultdict(list)
    for row in read_measurements(HERE / "servers" / f"{name}.csv", card):
        ratios[kind_of(row, fitted)].append(bench.trial(row, chip).at({}).seconds / row.seconds)
    for kind, own in ratios.items():
        median, most = np.quantile(np.abs(np.subtract(own, 1)), [0.5, 0.9])
        figures = f"{len(own)} | {median:.0%} | {most:.0%} | {np.median(own):.2f}"
        print(f"| {name} | {card} | {kind} | {figures} |", flush=True)


def main() -> None:
    print("| Work | Chip | Kind | Rows | Median | Nine in ten | Median ratio |")
    compare("h100", "serving")
    for name in FILES:
        for card in ("a100", "h100"):
            compare(card, name)


if __name__ == "__main__":
    main()
