"""What bounds a model, and which change to the chip would help most."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from lite_mlu.reports.report import Report
from lite_mlu.reports.units import scaled
from mlu_sim.chip import Chip, load_chip
from mlu_sim.errors import Error

BOUNDS = {
    "matrix": "the matrix units",
    "vector": "the vector units",
    "dram": "DRAM bandwidth",
    "interconnect": "the interconnect",
    "latency": "latency and on-chip copies",
}
_DOUBLED = (
    "clusters",
    "matrix.rows",
    "matrix.cols",
    "vector.bytes_per_cycle",
    "dram.bytes_per_cycle",
    "sram.bytes_per_cycle",
    "port.bytes_per_cycle",
    "nram_bytes",
    "wram_bytes",
    "sram_bytes",
)
_HALVED = ("dram.latency", "sram.latency", "barrier_cycles")
_NOTICEABLE = 0.005
_WELL_FILLED = 0.25
_RIVALS = 0.5  # of the chip's time
_log = logging.getLogger(__name__)


class Change(NamedTuple):
    verb: str
    key: str
    value: float
    cycles: int
    saving: float  # as a share of the present cycles


def try_changes(
    report: Report,
    estimate: Callable[[Chip], Report],
    mapper: Callable[..., Iterable[int | None]] = map,
) -> list[Change]:
    """Compile again for the chip with one parameter improved at a time. The best comes first."""
    if not report.cycles:
        return []

    def cycles_with(overrides: dict[str, Any]) -> int | None:
        try:
            return estimate(load_chip(report.chip, overrides)).cycles
        except Error:  # the key is at its limit already
            return None

    settings = report.chip.settings()
    plans = [("Doubling", key, settings[key] * 2) for key in _DOUBLED]
    plans += [("Halving", key, settings[key] // 2) for key in _HALVED]
    if report.cards > 1:
        faster, sooner = "interconnect.bytes_per_second", "interconnect.latency_seconds"
        plans += [("Doubling", faster, settings[faster] * 2)]
        plans += [("Halving", sooner, settings[sooner] / 2)]
    _log.info("Trying %d changes to the chip", len(plans))
    found = mapper(cycles_with, [{key: value} for _, key, value in plans])
    changes = (
        Change(*plan, cycles, 1 - cycles / report.cycles)
        for plan, cycles in zip(plans, found, strict=True)
        if cycles is not None
    )
    return sorted(changes, key=lambda change: change.cycles)


def bound_shares(report: Report) -> list[tuple[str, float]]:
    """The share of the cycles in layers with each bound, the largest first."""
    cycles: Counter[str] = Counter()
    for layer in report.layers:
        cycles[layer.bound] += layer.cycles
    return [(bound, count / max(report.cycles, 1)) for bound, count in cycles.most_common()]


def is_mostly_on_the_host(report: Report) -> bool:
    return report.host_share >= 0.5 or (bool(report.host_ops) and not report.cycles)


def verdict(report: Report, changes: Sequence[Change]) -> str:
    transfers = report.to_card_seconds + report.from_card_seconds
    if not report.cycles or transfers < _RIVALS * report.seconds:
        return _on_the_chip(report, changes)
    return (
        f"{_on_the_chip(report, changes)} Moving the inputs and outputs takes another "
        f"{scaled(transfers, 's')}, beside the chip's {scaled(report.seconds, 's')}."
    )


def _on_the_chip(report: Report, changes: Sequence[Change]) -> str:
    if is_mostly_on_the_host(report):
        largest = max(report.host_ops, key=lambda op: op.macs)
        return f"Bring {largest.name} to the chip before you tune the chip. {largest.reason}"
    if not report.cycles:
        return "Nothing runs on the chip."
    bound, share = bound_shares(report)[0]
    sentence = f"{share:.0%} of the cycles are in layers bound by {BOUNDS[bound]}"
    if changes and changes[0].saving < _NOTICEABLE:
        sentence += ", and no single change to the chip helps"
    elif changes:
        best = changes[0]
        sentence += f"; {best.verb.lower()} {best.key} would help most, saving {best.saving:.0%}"
    if bound == "matrix" and report.utilization < share * _WELL_FILLED:
        return (
            f"{sentence}. Those units are busy, but mostly with filling, draining and empty cells: "
            "the layers are too small or too narrow for them."
        )
    return f"{sentence}."
