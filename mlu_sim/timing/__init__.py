"""Cycle counts of a verified program. They never depend on data."""

from mlu_sim.timing.profile import KernelTiming, Timing, measure

__all__ = ["KernelTiming", "Timing", "measure"]
