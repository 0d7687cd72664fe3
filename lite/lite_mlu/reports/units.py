"""Quantities as people read them."""

import math

EXACT_DB = 200.0  # stands for no error, and its negative for no signal, since JSON has no infinity
_PREFIXES = {-4: "p", -3: "n", -2: "µ", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T", 5: "P"}


def decibels(value: float) -> str:
    return "exact" if value == EXACT_DB else f"{value:.1f}"


def binary(size: int) -> str:
    """The size of a memory: 768 KiB."""
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def scaled(value: float, unit: str = "") -> str:
    """Three digits and an SI prefix: 1.23 ms, 45.6 MB."""
    value = float(f"{value:.3g}")
    power = math.floor(math.log10(abs(value)) / 3) if value else 0
    power = min(max(power, min(_PREFIXES)), max(_PREFIXES))
    return f"{value / 1000**power:.3g} {_PREFIXES[power]}{unit}".strip()


def percent(share: float) -> str:
    """A small share keeps two digits, so that it does not read as nothing."""
    return (
        f"{share:.0%}" if abs(share) >= 0.1 or not share else f"{float(f'{100 * share:.2g}'):.10g}%"
    )


def typed(setting: object) -> str:
    """As a user would write it: a large float keeps its exponent."""
    return f"{setting:.9g}" if isinstance(setting, float) else str(setting)
