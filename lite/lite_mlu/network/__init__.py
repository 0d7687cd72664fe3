"""A model as it was read, and the options that it is compiled with."""

from lite_mlu.network.ir import Input, Network, SourceOp, checked, distinct, in_use

__all__ = ["Input", "Network", "SourceOp", "checked", "distinct", "in_use"]
