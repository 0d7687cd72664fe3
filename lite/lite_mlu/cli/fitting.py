"""The work of `lite-mlu fit`."""

from collections.abc import Sequence
from pathlib import Path

from lite_mlu.cli.flags import ChipFlags
from lite_mlu.cli.outputs import check_outputs, write_json
from lite_mlu.cli.tables import table
from lite_mlu.fitting.fit import Fit, Run, fit, fitted_error, predicted_error
from mlu_sim.chip import DEFAULT_CHIP, load_chip
from mlu_sim.files import write_text
from mlu_sim.sources import note_source


def fit_chip(
    paths: Sequence[Path],
    keys: Sequence[str],
    flags: ChipFlags,
    card: str | None,
    output: Path,
    json_file: Path | None,
) -> None:
    chip = load_chip(flags.chip or DEFAULT_CHIP, flags.overrides)
    for path in paths:
        note_source(path)
    check_outputs(output, json_file)
    result = fit(paths, [key.strip() for item in keys for key in item.split(",")], chip, card=card)
    _show(result)
    write_text(output, result.to_toml())
    write_json(json_file, result.to_dict())


def _show(result: Fit) -> None:
    def row(name: str, runs: Sequence[Run]) -> list[object]:
        left_out = predicted_error(runs)
        return [
            name,
            len(runs),
            f"{fitted_error(runs):.0%}",
            "" if left_out is None else f"{left_out:.0%}",
        ]

    table(["Key", ">Fitted"], ([key, f"{value:,}"] for key, value in result.values.items()))
    rows = [*(row(*item) for item in result.networks.items()), row("All", result.runs)]
    table(["Network", ">Runs", ">Median error", ">When it is left out"], rows)
