"""The HTML page of the difference between two reports."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lite_mlu.explaining.difference import Difference
from lite_mlu.pages.rendering import render
from lite_mlu.reports.units import scaled

_TOTALS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "cycles": ("Cycles", "{:,}".format),
    "seconds": ("Time", partial(scaled, unit="s")),
    "energy_joules": ("Energy", partial(scaled, unit="J")),
    "dram_bytes": ("DRAM traffic", partial(scaled, unit="B")),
    "host_ops": ("Host operators", str),
}


def shown_totals(found: Difference) -> Iterator[list[str]]:
    for key, (title, shown) in _TOTALS.items():
        before, after = found.totals[key]
        yield [title, shown(before), shown(after), f"{after / before - 1:+z.1%}" if before else ""]


def difference_page(found: Difference) -> str:
    return render(
        "difference.html",
        f"From {found.titles.before} to {found.titles.after}",
        {},
        {"notes": found.notes},
        found=found,
        totals=shown_totals(found),
        changed=[own for own in found.layers if own.change],
    )
