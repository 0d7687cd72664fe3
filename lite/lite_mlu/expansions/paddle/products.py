"""Convolutions and matrix products, with what Paddle-Lite's optimizer fuses into them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.activations import PRELU_MODES, activate, prelu
from lite_mlu.expansions.paddle.call import dequantize
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from lite_mlu.expansions.paddle.quantization import KERNEL, lite_quantize
from mlu_bridges.window import same_padding
from mlu_sim.dtypes import INT8, Shape
from mlu_sim.errors import Error
from mlu_sim.isa.operands import window_span

# What Paddle-Lite and oneDNN call the settings of a fused activation, besides their own names.
_FUSED_SETTINGS = {
    "alpha": ("leaky_relu_alpha", "fuse_alpha"),
    "threshold": ("hard_swish_threshold", "fuse_brelu_threshold"),
    "scale": ("hard_swish_scale",),
    "offset": ("hard_swish_offset",),
    "beta": ("swish_scale",),
}


def padding(
    op: PaddleCall, pixels: Shape, taps: Sequence[int], strides: Sequence[int]
) -> list[int]:
    """As ONNX lists it: before each axis, then after each."""
    pads = op.ints("paddings") or [0] * len(pixels)
    match op.choice("padding_algorithm", "EXPLICIT", "", "SAME", "VALID"):
        case "VALID":
            return [0] * 2 * len(pixels)
        case "SAME":
            axes = zip(pixels, taps, strides, strict=True)
            sides = [same_padding(*axis, 1, "SAME_UPPER") for axis in axes]
            return [pad for side in zip(*sides, strict=True) for pad in side]
    return pads * 2 if len(pads) == len(pixels) else pads[::2] + pads[1::2]


def _product(
    g: Emitter,
    op: PaddleCall,
    slots: tuple[str, str],
    channel_axis: int,
    compute: Callable[[Value, Value], Value],
) -> Value:
    """Call `compute` on real operands. Paddle-Lite's int8 kernels take and may give codes."""
    x = op[slots[0]]
    w = op.weight(slots[1], channel_axis)
    kernel = op.get(KERNEL, "")
    if not (op.get("enable_int8", False) and w.dtype == INT8):
        return compute(x, w)

    def steps(*names: str) -> list[float]:
        for name in names:
            if found := op.numbers(name):
                return found
        raise Error(f"It is in int8, and has no {names[0]}.")

    if x.dtype == INT8 or "int8" in kernel or "fp32" in kernel:
        x = dequantize(g, x, steps(f"{slots[0]}0_scale", "input_scale"))
    w = dequantize(g, w, steps(f"{slots[1]}0_scale", "weight_scale"), channel_axis)
    out = compute(x, w)
    if "int8out" not in kernel.replace("_", ""):
        return out
    return lite_quantize(g, out, steps("Out0_scale", "Output0_scale", "output_scale")[0])


def fused_activation(g: Emitter, op: PaddleCall, x: Value) -> Value:
    named = [op.get(name, "") for name in ("act_type", "activation_type", "fuse_activation")]
    named[0] *= op.get("with_act", False)
    flagged = [
        name
        for name in ("relu", "sigmoid", "tanh", "swish", "abs")
        if op.get(f"fuse_{name}", False)
    ]
    kind = next(filter(None, named + flagged), None)

    def setting(name: str, default: Any) -> Any:
        if kind == "relu6" and op.type == "fc":
            return op.get("alpha", default)
        return op.get(next(filter(op.has, _FUSED_SETTINGS.get(name, ())), name), default)

    if kind == "prelu":
        slope = op.optional("Prelu_alpha") or op["Alpha"]
        return prelu(g, x, slope, op.choice("prelu_mode", *PRELU_MODES))
    return activate(g, kind, x, setting) if kind else x


def window_of(op: PaddleCall, x: Value, w: Value) -> dict[str, Any]:
    """SAME padding, also that of a transposed convolution, is for the input and has no dilation."""
    ones = [1] * (x.rank - 2)
    strides = op.ints("strides") or ones
    dilations = op.ints("dilations") or ones
    return {
        "strides": strides,
        "dilations": ones if op.get("padding_algorithm", "") == "SAME" else dilations,
        "group": op.get("groups", 1),
        "pads": padding(op, x.shape[2:], w.shape[2:], strides),
    }


@imports("conv2d", "depthwise_conv2d", "conv3d")
def conv(g: Emitter, op: PaddleCall) -> Value:
    def compute(x: Value, w: Value) -> Value:
        x = op.channels_first(x)
        bias = op.optional("Bias") and g("Reshape", op["Bias"], [-1])
        out = op.own_layout(g("Conv", x, w, bias, **window_of(op, x, w)))
        if residual := op.optional("ResidualData"):
            op.ignore("fuse_residual_connection")
            out = g("Add", out, residual)
        return fused_activation(g, op, out)

    return _product(g, op, ("Input", "Filter"), 0, compute)


@imports("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def conv_transpose(g: Emitter, op: PaddleCall) -> Value:
    def compute(x: Value, w: Value) -> Value:
        x = op.channels_first(x)
        window = window_of(op, x, w)
        extra = op.ints("output_padding") or [0] * (x.rank - 2)
        pads = window["pads"]
        for i, size in enumerate(op.ints("output_size")):
            reach = window_span(
                x.shape[2 + i], w.shape[2 + i], window["strides"][i], window["dilations"][i]
            )
            extra = [*extra[:i], size - reach + pads[i] + pads[x.rank - 2 + i], *extra[i + 1 :]]
        out = g("ConvTranspose", x, w, op.optional("Bias"), **window, output_padding=extra)
        return fused_activation(g, op, op.own_layout(out))

    return _product(g, op, ("Input", "Filter"), 1, compute)


@imports("deformable_conv", "deformable_conv_v1")
def deformable_conv(g: Emitter, op: PaddleCall) -> Value:
    x, w = op["Input"], op.weight("Filter", 0)
    op.ignore("im2col_step")  # how many images its kernel takes at once
    operands = x, w, op["Offset"], op.optional("Bias"), op.optional("Mask")
    sets = op.get("deformable_groups", 1)
    return fused_activation(
        g, op, g("DeformConv", *operands, **window_of(op, x, w), offset_group=sets)
    )


def _flat_product(g: Emitter, x: Value, w: Value, x_split: int, w_split: int) -> Value:
    rows = g("Reshape", x, [*x.shape[:x_split], math.prod(x.shape[x_split:])], allowzero=1)
    out = g("MatMul", rows, g("Flatten", w, axis=w_split))
    return g("Reshape", out, [*x.shape[:x_split], *w.shape[w_split:]], allowzero=1)


@imports("fc")
def fc(g: Emitter, op: PaddleCall) -> Value:
    def compute(x: Value, w: Value) -> Value:
        if op.get(
            "padding_weights", False
        ):  # four more rows and columns, for the sake of x86 caches
            w = g("Slice", w, [0, 0], [-4, -4])
        split = op.get("in_num_col_dims", 1)
        if op.choice("op_type", "mul", "", "matmul", "matmul_v2").startswith("matmul"):
            split = x.rank - 1
        op.ignore("x_num_col_dims", "y_num_col_dims")  # left over from the product that was fused
        if op.get("activation_type", "") != "relu6":
            op.choice("alpha", 1.0)
        out = _flat_product(g, x, w, split, 1)
        if bias := op.optional("Bias"):
            out = g("Add", out, g("Reshape", bias, [-1]))
        return fused_activation(g, op, out)

    return _product(g, op, ("Input", "W"), -1, compute)


@imports("mul")
def mul(g: Emitter, op: PaddleCall) -> Value:
    splits = op.get("x_num_col_dims", 1), op.get("y_num_col_dims", 1)
    return _product(g, op, ("X", "Y"), -1, lambda x, w: _flat_product(g, x, w, *splits))


@imports("matmul", "matmul_v2", "bmm")
def matmul(g: Emitter, op: PaddleCall) -> Value:
    swaps = [op.get(f"trans_{s}", False) | op.get(f"transpose_{s.upper()}", False) for s in "xy"]

    def compute(*operands: Value) -> Value:
        x, y = (
            g("Transpose", v, perm=[*range(v.rank - 2), v.rank - 1, v.rank - 2])
            if swap and v.rank > 1
            else v
            for v, swap in zip(operands, swaps, strict=True)
        )
        out = g("MatMul", x, y)
        alpha = op.get("alpha", 1.0)
        return out if alpha == 1 else g("Mul", out, alpha)

    return _product(g, op, ("X", "Y"), -2 if swaps[1] else -1, compute)
