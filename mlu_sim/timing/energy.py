"""The energy that work takes, and the clock that a limit on power allows."""

from collections.abc import Iterable

from mlu_sim.chip import Chip
from mlu_sim.timing.prices import Usage
from mlu_sim.timing.profile import KernelTiming


def switching_joules(kernels: Iterable[KernelTiming], chip: Chip) -> float:
    """Without what the card draws anyway."""
    return 1e-12 * sum(kernel.runs * _picojoules(kernel.usage, chip) for kernel in kernels)


def _picojoules(usage: Usage, chip: Chip) -> float:
    prices = chip.energy
    by_format = dict(prices.mac)
    return float(
        sum(count * by_format[name] for name, count in usage.macs.items())
        + usage.vector_steps * prices.vector_step
        + usage.dram_bytes * prices.dram_byte
        + usage.gsram_bytes * prices.sram_byte
        + usage.local_bytes * prices.local_byte
        + usage.interconnect_bytes * prices.interconnect_byte
    )


def sustained_clock_hz(chip: Chip, cycles: int, joules: float) -> float:
    """When work of so many cycles and so much switching energy is run over and over."""
    if not (chip.power.limit_watts and joules):
        return chip.clock_hz
    return min(chip.clock_hz, (chip.power.limit_watts - chip.static_watts) * cycles / joules)
