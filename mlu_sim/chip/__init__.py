"""What a chip consists of, and the presets."""

from mlu_sim.chip.description import (
    BASIC_KEYS,
    DEFAULT_CHIP,
    KEYS,
    PRESETS,
    Chip,
    chip_from_settings,
    describe_invalid,
    load_chip,
    overridden,
)

__all__ = [
    "BASIC_KEYS",
    "DEFAULT_CHIP",
    "KEYS",
    "PRESETS",
    "Chip",
    "chip_from_settings",
    "describe_invalid",
    "load_chip",
    "overridden",
]
