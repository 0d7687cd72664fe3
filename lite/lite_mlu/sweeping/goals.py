"""What a search is after, and what can be said of a design before it is compiled."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lite_mlu.reports.units import scaled
from lite_mlu.sweeping.points import Figures, hardware_figures
from mlu_sim.chip import Chip
from mlu_sim.errors import Error, suggestion

PACES = "tokens_per_second", "tokens_per_second_per_card"
TIMES = "seconds", "seconds_per_item"
GAINS = *PACES, "utilization"  # more is better, so a limit is the least
COSTS = (
    *TIMES,
    *("cycles", "energy_joules", "joules_per_item", "watts", "dram_bytes", "interconnect_bytes"),
    *("area_mm2", "cards", "mac_cells", "on_chip_bytes", "dram_bytes_per_second"),
)
UNITS = {
    **dict.fromkeys(TIMES, "s"),
    **dict.fromkeys(("energy_joules", "joules_per_item"), "J"),
    **dict.fromkeys(("dram_bytes", "interconnect_bytes", "on_chip_bytes"), "B"),
    "dram_bytes_per_second": "B/s",
    "watts": "W",
}
_MOST_OBJECTIVES = 2


@dataclass(frozen=True)
class Goal:
    """Figures that are missing or None are taken to be as good as can be."""

    objectives: tuple[str, ...]
    limits: Mapping[str, float]

    @staticmethod
    def of(
        minimize: str | Sequence[str], maximize: str | Sequence[str], limits: Mapping[str, float]
    ) -> "Goal":
        costs, gains = (
            [own] if isinstance(own, str) else list(own) for own in (minimize, maximize)
        )
        roles = [(costs, COSTS, "minimize"), (gains, GAINS, "maximize")]
        for keys, known, verb in [*roles, (list(limits), (*COSTS, *GAINS), "limit")]:
            for key in (key for key in keys if key not in known):
                raise Error(f"A search cannot {verb} {key!r}. {suggestion(key, known)}")
        for key, limit in limits.items():
            if not (isinstance(limit, numbers.Real) and 0 < float(limit) < math.inf):
                raise Error(f"The limit on {key} is {limit!r}, not a positive number.")
        if len(costs + gains) > _MOST_OBJECTIVES:
            raise Error("A search takes one objective or two. Make the others limits.")
        own_limits = {key: float(limit) for key, limit in limits.items()}
        return Goal(tuple(gains + costs or ["seconds_per_item"]), own_limits)

    @property
    def keys(self) -> set[str]:
        return {*self.objectives, *self.limits}

    def costs(self, figures: Figures) -> tuple[float, ...]:
        return tuple(_as_cost(key, figures.get(key)) for key in self.objectives)

    def excesses(self, figures: Figures) -> dict[str, float]:
        """For each limit that they break, by what share of it."""
        shares = {
            key: (_as_cost(key, figures.get(key)) - _as_cost(key, limit)) / limit
            for key, limit in self.limits.items()
        }
        return {key: share for key, share in shares.items() if share > 0}


def shown(key: str, value: float) -> str:
    return scaled(value, UNITS[key]) if key in UNITS else f"{round(value, 2):,}"


def _as_cost(key: str, value: float | None) -> float:
    return -math.inf if value is None else -value if key in GAINS else value


def best_case(chip: Chip, like: Figures) -> dict[str, float]:
    """What no schedule beats on a chip, from a row with the same MACs, formats and bytes."""
    cells = hardware_figures(chip, 1)["mac_cells"]
    at_peak = like["utilization"] * like["cycles"] * like["mac_cells"] / cells
    cycles = max(at_peak, like["least_dram_bytes"] / chip.dram.bytes_per_cycle)
    share = cycles / chip.clock_hz / like["seconds"]
    times = {key: like[key] * share for key in TIMES}
    return {"cycles": cycles, **times, **{key: like[key] / share for key in PACES if like.get(key)}}
