"""A simulator of an MLU-like accelerator: one instruction stream gives values and cycles."""

from mlu_sim.errors import Error

__all__ = ["Error"]
