"""Computes a verified program's values, by running its instructions as native code."""

from mlu_sim.execution.executable import Executable, Ran, Readings

__all__ = ["Executable", "Ran", "Readings"]
