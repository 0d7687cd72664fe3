"""Turns an MLU graph into a program: places tensors, tiles each operator and spreads it out."""

from mlu_bridges.schedule.program import schedule

__all__ = ["schedule"]
