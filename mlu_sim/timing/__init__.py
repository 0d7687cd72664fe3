"""Cycle counts of a verified program. They never depend on data."""

from mlu_sim.timing.profile import KernelTiming, Timing, cycles_alone, measure

__all__ = ["KernelTiming", "Timing", "cycles_alone", "measure"]
