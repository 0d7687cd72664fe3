"""How much a host node multiplies, so that a report can say what its cycles leave out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lite_mlu.host.node import HostNode
from lite_mlu.host.runner import ONNXRUNTIME_DOMAINS
from mlu_bridges.graph import Node

_MATMULS = ("MatMul", "MatMulInteger", "FusedMatMul", "TransposeMatMul", "Gemm", "FusedGemm")
_CONVOLUTIONS = ("Conv", "ConvInteger", "FusedConv", "NhwcConv", "DeformConv")
_PACKED_MATMULS = ("MatMulNBits", "MatMulBnb4")
_RECURRENT = ("LSTM", "GRU", "RNN")
_WITHOUT_A_RULE = ("Einsum", "Attention", "LinearAttention", "LinearClassifier", "LinearRegressor")
_PRODUCTS = (
    *_MATMULS,
    *_CONVOLUTIONS,
    *_RECURRENT,
    *_WITHOUT_A_RULE,
    *("ConvTranspose", "QLinearConv", "QLinearMatMul"),
)


@dataclass(frozen=True)
class Macs:
    count: int = 0
    complete: bool = True  # False if there may be more, which cannot be counted

    def __add__(self, other: Macs) -> Macs:
        return Macs(self.count + other.count, self.complete and other.complete)


UNCOUNTED = Macs(0, complete=False)


def may_multiply(kind: str) -> bool:
    """Nothing describes onnxruntime's own operators, so any of them may."""
    domain, _, type_ = kind.rpartition(".")
    return type_ in (*_PRODUCTS, "If", "Loop", "Scan") or domain in ONNXRUNTIME_DOMAINS


def macs_of(node: HostNode, inputs: Sequence[Node | None], out: Node | None) -> Macs:
    """For a node without subgraphs."""
    tensors = [tensor for tensor in inputs if tensor]
    if not may_multiply(node.kind):
        return Macs()
    if out is None or len(tensors) < max(len(inputs), 2):
        return UNCOUNTED
    x, w = tensors[:2]
    if node.type in _MATMULS:
        return Macs(out.size * x.shape[-2 if node.attributes.get("transA") and x.rank > 1 else -1])
    if node.type in _PACKED_MATMULS:
        return Macs(out.size * x.shape[-1])
    if node.type in _CONVOLUTIONS:
        return Macs(out.size * math.prod(w.shape[1:]))
    if node.type == "ConvTranspose":
        return Macs(x.size * math.prod(w.shape[1:]))
    if node.type in _RECURRENT:
        return Macs(math.prod(x.shape[:2]) * (w.size + tensors[2].size))
    if node.type == "Einsum" and len(tensors) == 2 and "." not in node.attributes["equation"]:
        letters = filter(str.isalpha, node.attributes["equation"])
        return Macs(math.prod(dict(zip(letters, x.shape + w.shape, strict=False)).values()))
    return UNCOUNTED
