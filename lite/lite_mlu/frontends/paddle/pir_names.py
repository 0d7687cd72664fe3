"""How PIR's operators are called in a ProgramDesc.

An entry is `type: input slots > output slots; old attribute=new attribute`. A slot in lower case
is an attribute that PIR passes as an operand. What is left out is `X > Out` under the same name.
"""

import re
from typing import NamedTuple

_BINARY = {
    "add": "elementwise_add",
    "subtract": "elementwise_sub",
    "multiply": "elementwise_mul",
    "divide": "elementwise_div",
    "maximum": "elementwise_max",
    "minimum": "elementwise_min",
    "remainder": "elementwise_mod",
    "floor_divide": "elementwise_floordiv",
    **{name: f"elementwise_{name}" for name in ("fmax", "fmin", "heaviside")},
    **{name: name for name in ("elementwise_pow", "bmm", "equal", "not_equal", "equal_all")},
    **{name: name for name in ("dot", "kron", "dist", "copysign", "swiglu")},
    **{f"{a}_{b}": f"{a}_{b}" for a in ("less", "greater") for b in ("than", "equal")},
    **{f"{a}_{b}": f"{a}_{b}" for a in ("logical", "bitwise") for b in ("and", "or", "xor")},
}
_INTERPOLATION = "X OutSize SizeTensor Scale"
_ENTRIES = {
    **{name: f"{kind}: X Y" for name, kind in _BINARY.items()},
    **{
        name: f"reduce_{name}: X dim; keepdim=keep_dim axis=dim dtype=out_dtype"
        for name in ("sum", "mean", "max", "min", "prod", "any", "all", "amax", "amin")
    },
    **{
        name: f"{name}: Input Filter > Output"
        for name in ("conv2d", "depthwise_conv2d", "conv3d", "conv3d_transpose")
    },
    **{
        name: f"{name}: Input Filter output_size > Output"
        for name in ("conv2d_transpose", "depthwise_conv2d_transpose")
    },
    **{
        f"{name}_interp": f"{name}_interp_v2: {_INTERPOLATION}"
        for name in ("nearest", "linear", "bilinear", "trilinear", "bicubic")
    },
    **{f"arg{name}": f"arg_{name}: X axis" for name in ("max", "min")},
    "matmul": "matmul_v2: X Y; transpose_x=trans_x transpose_y=trans_y",
    "batch_norm": "batch_norm: X Mean Variance Scale Bias > Y; data_format=data_layout",
    "layer_norm": "layer_norm: X Scale Bias > Y",
    "instance_norm": "instance_norm: X Scale Bias > Y",
    "group_norm": "group_norm: X Scale Bias > Y; data_format=data_layout",
    "pool2d": "pool2d: X ksize",
    "hardsigmoid": "hard_sigmoid",
    "hardswish": "hard_swish",
    "leaky_relu": "leaky_relu; negative_slope=alpha",
    "mish": "mish; lambda=threshold",
    "prelu": "prelu: X Alpha",
    "pow": "pow; y=factor",
    "clip": "clip: X min max",
    "scale": "scale: X scale",
    "add_n": "sum",
    "dropout": "dropout: X Seed dropout_prob; p=dropout_prob mode=dropout_implementation",
    "where": "where: Condition X Y",
    "cast": "cast; dtype=out_dtype",
    "reshape": "reshape2: X shape",
    "transpose": "transpose2; perm=axis",
    "flatten": "flatten_contiguous_range",
    "squeeze": "squeeze2: X axes",
    "unsqueeze": "unsqueeze2: X axes",
    "concat": "concat: X axis",
    "stack": "stack > Y",
    "unstack": "unstack > Y",
    "unbind": "unstack > Y",
    "split": "split: X sections axis",
    "split_with_num": "split: X axis",
    "slice": "slice: Input starts ends",
    "strided_slice": "strided_slice: Input starts ends strides",
    "set_value": "set_value: Input starts ends steps",
    "set_value_with_tensor": "set_value_with_tensor: Input ValueTensor starts ends steps",
    "take_along_axis": "take_along_axis: Input Index; axis=Axis",
    "expand": "expand_v2: X shape",
    "expand_as": "expand_as_v2: X Y",
    "tile": "tile: X repeat_times",
    "gather": "gather: X Index axis",
    "gather_nd": "gather_nd: X Index",
    "index_select": "index_select: X Index; axis=dim",
    "embedding": "lookup_table_v2: Ids W",
    "topk": "top_k_v2: X k > Out Indices",
    "argsort": "argsort > Out Indices",
    "linspace": "linspace: Start Stop Num",
    **{
        name: f"{name} > Out Mask; kernel_size=ksize"
        for name in ("max_pool2d_with_index", "max_pool3d_with_index")
    },
    **{name: f"{name}; kernel_size=ksize" for name in ("pool3d", "lp_pool2d")},
    **{name: f"{name}: X Indices output_size; padding=paddings" for name in ("unpool", "unpool3d")},
    **{name: f"{name}_v2" for name in ("isnan", "isinf", "isfinite", "diag")},
    **{name: f"{name}: Input" for name in ("diagonal", "trace", "diag_embed")},
    **{name: f"{name}: Input Other Rtol Atol" for name in ("isclose", "allclose")},
    **{name: f"{name}: x > out indices" for name in ("cummax", "cummin")},
    **{name: f"{name} > Out Indices" for name in ("kthvalue", "median")},
    "interp_antialias": f"interp_antialias: {_INTERPOLATION}",
    "hardshrink": "hard_shrink",
    "hardtanh": "brelu",
    "softshrink": "softshrink; threshold=lambda",
    "array_write": "write_to_array: Array X I",
    "array_read": "read_from_array: X I",
    "array_length": "lod_array_length",
    "array_to_tensor": "tensor_array_to_tensor",
    "assign_out": "assign",
    "increment": "increment; value=step",
    "label_smooth": "label_smooth: X PriorDist",
    "atan2": "atan2: X1 X2",
    "lerp": "lerp: X Y Weight",
    "addmm": "addmm: Input X Y; alpha=Alpha beta=Beta",
    "mv": "mv: X Vec",
    "cross": "cross: X Y; axis=dim",
    "einsum": "einsum: Operands",
    "bilinear": "bilinear_tensor_product: X Y Weight Bias",
    "frobenius_norm": "frobenius_norm: X dim",
    "numel": "size: Input",
    "eye": "eye: num_rows num_columns",
    "one_hot": "one_hot_v2: X depth",
    "sequence_mask": "sequence_mask: X maxlen",
    "crop": "crop_tensor: X shape offsets",
    "searchsorted": "searchsorted: SortedSequence Values",
    "multiplex": "multiplex: X Ids",
    "masked_select": "masked_select: X Mask",
    "masked_fill": "masked_fill: X Mask Value",
    "index_sample": "index_sample: X Index",
    "index_add": "index_add: X Index AddValue",
    "index_put": "index_put: x indices value",
    "scatter": "scatter: X Ids Updates",
    "scatter_nd_add": "scatter_nd_add: X Index Updates",
    "put_along_axis": "put_along_axis: Input Index Value; "
    "axis=Axis reduce=Reduce include_self=Include_self",
    "repeat_interleave": "repeat_interleave; repeats=Repeats axis=dim",
    "repeat_interleave_with_tensor_index": "repeat_interleave: X RepeatsTensor; axis=dim",
    "affine_grid": "affine_grid: Theta output_shape",
    "deformable_conv": "deformable_conv: Input Offset Filter Mask",
    "roi_align": "roi_align: X ROIs RoisNum",
    "nms": "nms: Boxes; threshold=iou_threshold",
    "matrix_nms": "matrix_nms: BBoxes Scores > Out Index RoisNum",
    "cumsum": "cumsum: X axis",
    "roll": "roll: X shifts",
    "pad": "pad: X pad_value",
    "pad3d": "pad3d: X paddings; pad_value=value",
    "grid_sample": "grid_sampler: X Grid > Output",
    "nonzero": "where_index: Condition",
    "shape": "shape: Input",
    "shape64": "shape64: Input",
    "full": "fill_constant",
    "full_with_tensor": "fill_constant: value shape",
    "full_like": "fill_any_like: X value",
    "full_int_array": "assign_value; value=values",
    "arange": "range: Start End Step",
    "rnn": "rnn: Input PreState WeightList SequenceLength DropoutState > Out DropoutState State",
    "prior_box": "prior_box: Input Image > Boxes Variances",
    "box_coder": "box_coder: PriorBox PriorBoxVar TargetBox > OutputBox",
    "yolo_box": "yolo_box: X ImgSize > Boxes Scores",
    "multiclass_nms3": "multiclass_nms3: BBoxes Scores RoisNum > Out Index NmsRoisNum",
    **{
        name: f"{name}: X Scale ZeroPoint InAccum InState > Y"
        for name in ("quantize_linear", "dequantize_linear")
    },
    **{
        f"fake_{name}_abs_max": f"fake_{name}_abs_max: X InScale InAccum InState > Out OutScale"
        for name in (
            "quantize_range",
            "quantize_moving_average",
            "quantize_dequantize_moving_average",
        )
    },
    "fake_dequantize_max_abs": "fake_dequantize_max_abs: X Scale",
    "fake_channel_wise_dequantize_max_abs": "fake_channel_wise_dequantize_max_abs: X Scales",
}


class Signature(NamedTuple):
    kind: str
    inputs: list[str]
    outputs: list[str]
    renames: dict[str, str]


def signature_of(name: str) -> Signature:
    entry = _ENTRIES.get(name, name)

    def after(mark: str, default: str) -> list[str]:
        found = re.search(f"{mark}([^:>;]*)", entry) if name in _ENTRIES else None
        return (found[1] if found else default).split()

    renames = dict(pair.split("=") for pair in after(";", ""))
    return Signature(after("^", name)[0], after(":", "X"), after(">", "Out"), renames)
