"""onnxruntime's operators on weights of 2, 4 or 8 bits, with a scale for each block."""

import math
from typing import NamedTuple

import numpy as np

from mlu_bridges import products
from mlu_bridges.bind import bind
from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_bridges.graph.constants import Constant, Narrow
from mlu_bridges.registry import Op, attribute, axis_of, bridge, constant, constraint, valid
from mlu_bridges.weights.packing import SUB_BYTE
from mlu_sim.dtypes import UINT2, UINT4, UINT8, Array, Shape, is_float
from mlu_sim.isa.index import ceil_div

_CODES = {2: UINT2, 4: UINT4, 8: UINT8}
_WHOLE_BYTES = attribute("bits", "The codes must have 2, 4 or 8 bits.", _CODES.__contains__)


def unpacked(node: Node, bits: int, shape: Shape) -> Constant:
    """From bytes whose lowest bits come first. Each row along the last axis may end in padding."""
    assert node.constant
    rows, length = math.prod(shape[:-1]), shape[-1]
    per_byte = 8 // bits if node.dtype == UINT8 else 1
    fits = rows and node.size % rows == 0 and node.size // rows * per_byte >= length
    valid(fits, f"Its {node.size} values do not hold {rows} rows of {length}.")

    def unpack(array: Array) -> Array:
        array = array.reshape(rows, -1)
        if per_byte > 1:
            fields = [array >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
            array = np.stack(fields, -1).reshape(rows, -1).astype(dtype)
        return array[:, :length].reshape(shape)

    dtype = _CODES[bits] if per_byte > 1 else node.dtype
    return node.constant.derived(("unpacked", bits, shape), dtype, shape, unpack)


def _weights(
    op: Op, codes: Node, scale: Node, zero: Node | None, shape: Shape, block_axis: int
) -> Constant:
    blocks = Blocks(op.get("bits", 4), op.get("block_size", 128), block_axis)
    return in_blocks(codes, scale, zero, shape, blocks).widened(scale.dtype)


class Blocks(NamedTuple):
    bits: int
    size: int
    axis: int


def in_blocks(codes: Node, scale: Node, zero: Node | None, shape: Shape, blocks: Blocks) -> Narrow:
    bits, block, block_axis = blocks
    valid(block >= 1, "The block size is not positive.")
    by_block = (*shape[:block_axis], ceil_div(shape[block_axis], block), *shape[block_axis + 1 :])
    middle = 1 << bits - 1 if codes.dtype == UINT8 else 0
    is_packed = codes.dtype == UINT8 and 8 * codes.size == bits * math.prod(by_block) * block
    return Narrow(
        unpacked(codes, bits, shape),
        unpacked(scale, bits, by_block),
        unpacked(zero, bits, by_block) if zero else middle,
        block_axis=block_axis,
        block=block,
        in_bytes=codes.constant if is_packed and bits < 8 else None,
    )


@constraint("The rows must not be reordered.")
def _no_group_indices(op: Op) -> str | None:
    return "it has g_idx" if op.optional(4) else None


@bridge(
    "com.microsoft.MatMulNBits",
    needs=[
        _WHOLE_BYTES,
        constant("The weights", 1, 2, 3),
        _no_group_indices,
        attribute("weight_prepacked", "They must not be packed for a GPU.", lambda way: not way),
    ],
)
def matmul_n_bits(graph: Builder, op: Op) -> Node:
    x = op[0]
    valid(x.rank, "The input is a scalar.")
    op.ignore("accuracy_level")  # it allows less accuracy, and demands none
    shape = op.get("N", 0), op.get("K", 0)
    w = graph.const(_weights(op, op[1], op[2], op.optional(3), shape, block_axis=1))
    factors = bind(graph, graph.reshape(x, (1, x.size)) if x.rank == 1 else x, w, channel_axis=0)
    sums = products.matmul(graph, *factors)
    out = products.real(graph, sums, factors, sums.rank - 1, op.optional(5), x.dtype)
    return graph.reshape(out, (*x.shape[:-1], w.shape[0]))


@constraint("The codes must be integers.")
def _integer_table(op: Op) -> str | None:
    is_integer = op[0].dtype in (UINT8, *SUB_BYTE) and not is_float(op[0].dtype)
    return None if is_integer else f"they are {op[0].dtype}"


@bridge(
    "com.microsoft.GatherBlockQuantized",
    needs=[_WHOLE_BYTES, constant("The table", 0, 2, 3), _integer_table],
)
def gather_block_quantized(graph: Builder, op: Op) -> Node:
    codes = op[0]
    block_axis = axis_of(op.get("quantize_axis", 1), codes.rank)
    per_byte = 8 // op.get("bits", 4) if codes.dtype == UINT8 else 1
    shape = (*codes.shape[:-1], codes.shape[-1] * per_byte)
    table = _weights(op, codes, op[2], op.optional(3), shape, block_axis)
    return graph.gather(graph.const(table), op[1], axis_of(op.get("gather_axis", 0), codes.rank))
