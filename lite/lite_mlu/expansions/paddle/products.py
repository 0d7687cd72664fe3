"""Convolutions and matrix products, with what Paddle-Lite's optimizer fuses into them."""

import math
from collections.abc import Callable
from typing import Any

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.activations import activate
from lite_mlu.expansions.paddle.importer import PaddleCall, dequantize, imports
from lite_mlu.expansions.paddle.quantization import KERNEL, lite_quantize
from mlu_bridges.window import same_padding
from mlu_sim.dtypes import INT8
from mlu_sim.operands import window_span


def padding(op: PaddleCall, rank: int = 2) -> dict[str, Any]:
    """Paddle's padding as ONNX's attributes."""
    if (algorithm := op.get("padding_algorithm")) in ("SAME", "VALID"):
        return {"auto_pad": "SAME_UPPER" if algorithm == "SAME" else "VALID"}
    pads = op.get("paddings") or [0] * rank
    return {"pads": pads * 2 if len(pads) == rank else pads[::2] + pads[1::2]}


def _product(
    g: Emitter,
    op: PaddleCall,
    slots: tuple[str, str],
    channel_axis: int,
    compute: Callable[[Value, Value], Value],
) -> Value:
    """Call `compute` on real operands. Paddle-Lite's int8 kernels take and may give codes."""
    x, w = op[slots[0]], op.weight(slots[1], channel_axis)
    if not (op.get("enable_int8") and w.dtype == INT8):
        return compute(x, w)

    def steps(*names: str) -> list[float]:
        return next(filter(None, map(op.numbers, names)))

    if x.dtype == INT8 or "int8" in op.get(KERNEL, "") or "fp32" in op.get(KERNEL, ""):
        x = dequantize(g, x, steps(f"{slots[0]}0_scale", "input_scale"))
    w = dequantize(g, w, steps(f"{slots[1]}0_scale", "weight_scale"), channel_axis)
    out = compute(x, w)
    if "int8out" not in op.get(KERNEL, "").replace("_", ""):
        return out
    return lite_quantize(g, out, steps("Out0_scale", "Output0_scale", "output_scale")[0])


def _fused_activation(g: Emitter, op: PaddleCall, x: Value) -> Value:
    kind = op.get("act_type") if op.get("with_act") else op.get("activation_type")
    kind = kind or op.get("fuse_activation") or ("relu" if op.get("fuse_relu") else None)
    renamed = {
        "alpha": op.get("leaky_relu_alpha", op.get("fuse_alpha", op.get("alpha"))),
        "threshold": op.get(
            "hard_swish_threshold", op.get("fuse_brelu_threshold", op.get("threshold"))
        ),
        "scale": op.get("hard_swish_scale", op.get("scale")),
        "offset": op.get("hard_swish_offset", op.get("offset")),
        "slope": op.get("slope"),
    }
    if kind == "prelu":
        return g("PRelu", x, g("Reshape", op["Prelu_alpha"], [-1] + [1] * (x.rank - 2)))
    settings = {name: value for name, value in renamed.items() if value is not None}
    return activate(g, kind, x, settings.get) if kind else x


def _window(op: PaddleCall) -> dict[str, Any]:
    dilations = [1, 1] if op.get("padding_algorithm") == "SAME" else op.get("dilations", [1, 1])
    return {
        "strides": op.get("strides", [1, 1]),
        "dilations": dilations,
        "group": op.get("groups", 1),
        **padding(op),
    }


@imports("conv2d", "depthwise_conv2d")
def conv2d(g: Emitter, op: PaddleCall) -> Value:
    def compute(x: Value, w: Value) -> Value:
        bias = op.optional("Bias") and g("Reshape", op["Bias"], [-1])
        out = op.own_layout(g("Conv", op.channels_first(x), w, bias, **_window(op)))
        if residual := op.optional("ResidualData"):
            out = g("Add", out, residual)
        return _fused_activation(g, op, out)

    return _product(g, op, ("Input", "Filter"), 0, compute)


@imports("conv2d_transpose", "depthwise_conv2d_transpose")
def conv2d_transpose(g: Emitter, op: PaddleCall) -> Value:
    def compute(x: Value, w: Value) -> Value:
        x, window = op.channels_first(x), _window(op)
        if window.pop("auto_pad", None) == "SAME_UPPER":  # as a conv over the *input* would pad
            axes = zip(x.shape[2:], window["strides"], w.shape[2:], strict=True)
            sides = (
                same_padding(size, taps, stride, 1, "SAME_UPPER") for size, stride, taps in axes
            )
            window["pads"] = [n for side in zip(*sides, strict=True) for n in side]
        extra, pads = op.get("output_padding") or [0, 0], window.get("pads", [0] * 4)
        for i, size in enumerate(op.numbers("output_size")):
            reach = window_span(
                x.shape[2 + i], w.shape[2 + i], window["strides"][i], window["dilations"][i]
            )
            extra = [*extra[:i], size - reach + pads[i] + pads[2 + i], *extra[i + 1 :]]
        out = g("ConvTranspose", x, w, op.optional("Bias"), **window, output_padding=extra)
        return _fused_activation(g, op, op.own_layout(out))

    return _product(g, op, ("Input", "Filter"), 1, compute)


def _flat_product(g: Emitter, x: Value, w: Value, x_split: int, w_split: int) -> Value:
    rows = g("Reshape", x, [*x.shape[:x_split], math.prod(x.shape[x_split:])], allowzero=1)
    out = g("MatMul", rows, g("Flatten", w, axis=w_split))
    return g("Reshape", out, [*x.shape[:x_split], *w.shape[w_split:]], allowzero=1)


@imports("fc")
def fc(g: Emitter, op: PaddleCall) -> Value:
    def compute(x: Value, w: Value) -> Value:
        if op.get("padding_weights"):  # four more rows and columns, for the sake of x86 caches
            w = g("Slice", w, [0, 0], [-4, -4])
        out = _flat_product(g, x, w, op.get("in_num_col_dims", 1), 1)
        if bias := op.optional("Bias"):
            out = g("Add", out, g("Reshape", bias, [-1]))
        return _fused_activation(g, op, out)

    return _product(g, op, ("Input", "W"), -1, compute)


@imports("mul")
def mul(g: Emitter, op: PaddleCall) -> Value:
    splits = op.get("x_num_col_dims", 1), op.get("y_num_col_dims", 1)
    return _product(g, op, ("X", "Y"), -1, lambda x, w: _flat_product(g, x, w, *splits))


@imports("matmul", "matmul_v2", "bmm")
def matmul(g: Emitter, op: PaddleCall) -> Value:
    swaps = [op.get(f"trans_{s}") or op.get(f"transpose_{s.upper()}") for s in "xy"]

    def compute(*operands: Value) -> Value:
        x, y = (
            g("Transpose", v, perm=[*range(v.rank - 2), v.rank - 1, v.rank - 2])
            if swap and v.rank > 1
            else v
            for v, swap in zip(operands, swaps, strict=True)
        )
        out, alpha = g("MatMul", x, y), op.get("alpha", 1)
        return out if alpha == 1 else g("Mul", out, alpha)

    return _product(g, op, ("X", "Y"), -2 if swaps[1] else -1, compute)
