"""Export small models with paddlepaddle itself, with what it computes for them.

Run it once with paddlepaddle 2.6, which writes paddle_pdmodel.npz, and once with 3.x, which writes
paddle_pir.npz. Each holds `case/file` entries: the model's files as bytes, inputs and outputs.
"""

import tempfile
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.vision import ops as vision
from paddle_rare_calls import RARE_CALLS
from paddle_tools import PIR, normal, raw, weight


def convolutions(x):
    last = paddle.transpose(x, [0, 2, 3, 1])
    return [
        F.conv2d(x, weight(3, 4, 3, 2), weight(3), stride=[2, 1], padding=[1, 0, 2, 1]),
        F.conv2d(x, weight(6, 2, 3, 3), padding="SAME", stride=2, groups=2),
        F.conv2d(x, weight(4, 1, 3, 3), padding=2, dilation=2, groups=4),
        F.conv2d(last, weight(2, 4, 2, 2), padding="VALID", data_format="NHWC"),
        F.conv2d_transpose(x, weight(4, 2, 3, 3), weight(2), stride=2, padding=1, output_padding=1),
        F.conv2d_transpose(x, weight(4, 1, 3, 3), stride=2, output_size=[14, 15], groups=4),
        F.conv2d_transpose(x, weight(4, 1, 3, 4), stride=2, padding="SAME"),
    ]


def pools(x):
    return [
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, 3, 2, ceil_mode=True),
        F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        F.max_pool2d(x, 2, 3, "VALID"),
        F.avg_pool2d(x, 3, 2, 1),
        F.avg_pool2d(x, 3, 2, 1, exclusive=False),
        F.avg_pool2d(x, 3, 2, 1, exclusive=False, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, "SAME"),
        F.avg_pool2d(paddle.transpose(x, [0, 2, 3, 1]), 2, data_format="NHWC"),
        F.avg_pool2d(x, 2, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 2, 2, 1, ceil_mode=True, exclusive=False),
        F.adaptive_max_pool2d(x, [4, 3]),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, [3, 4]),
        F.adaptive_avg_pool2d(x, [4, 9]),
    ]


def norms(x):
    statistics = weight(4), weight(4, positive=True), weight(4), weight(4)
    return [
        F.batch_norm(x, *statistics),
        F.instance_norm(x, weight=weight(4), bias=weight(4)),
        paddle.nn.GroupNorm(2, 4)(x),
        F.layer_norm(x, [6, 7], weight(42), weight(42)),
        F.layer_norm(x, [7]),
        F.normalize(x, axis=1),
        paddle.norm(x, 1, axis=2),
        F.softmax(x, 1),
        F.log_softmax(x),
    ]


def activations(x):
    x = x[0, :2] * 3
    names = "relu relu6 sigmoid tanh elu selu hardsigmoid hardswish silu swish mish softsign gelu"
    plain = "exp abs floor ceil sin cos erf reciprocal sign square"
    return [
        *(getattr(F, name)(x) for name in names.split()),
        *(getattr(paddle, name)(x) for name in plain.split()),
        *(function(paddle.abs(x)) for function in (paddle.log, paddle.sqrt, paddle.rsqrt)),
        paddle.round(x),
        F.gelu(x, approximate=True),
        F.softplus(x, beta=2),
        F.leaky_relu(x, 0.1),
        F.prelu(x, weight(6)),
        paddle.clip(x, -1, 2),
        paddle.pow(x, 3),
        F.dropout(x, 0.25, training=False, mode="downscale_in_infer"),
    ]


def arithmetic(x):
    x, y = x[:, 0], x[0, 1]
    whole, divisor = paddle.cast(x * 9, "int64"), paddle.cast(paddle.abs(y) * 3 + 1, "int64")
    tests = "equal not_equal less_than less_equal greater_than greater_equal"
    logic = paddle.logical_and, paddle.logical_or, paddle.logical_xor
    return [
        *(f(x, y) for f in (paddle.add, paddle.subtract, paddle.multiply, paddle.divide)),
        *(f(x, y) for f in (paddle.maximum, paddle.minimum, paddle.remainder)),
        paddle.pow(paddle.abs(x), y),
        paddle.remainder(whole, divisor),
        paddle.floor_divide(paddle.abs(whole), divisor),
        *(getattr(paddle, name)(whole, divisor) for name in tests.split()),
        *(f(x > 0, y > 0) for f in logic),
        paddle.logical_not(x > 0),
        paddle.bitwise_not(x > 0),
        paddle.where(x > 0, x, x * 2),
        paddle.scale(x, 2, 1, bias_after_scale=False),
        paddle.scale(whole, 3, 1),
        paddle.add_n([x, x * 2, x * x]),
        paddle.bmm(x, paddle.transpose(x, [0, 2, 1])),
        paddle.matmul(x, y, transpose_y=True),
    ]


def reductions(x):
    return [
        paddle.sum(x, [1, 3]),
        paddle.sum(x > 0, 1),
        paddle.mean(x, -1, keepdim=True),
        paddle.mean(x),
        paddle.max(x, 2),
        paddle.min(x),
        paddle.prod(x, 1),
        paddle.any(x > 1, 1),
        paddle.all(x > -1, 1),
        paddle.argmax(x, 1),
        paddle.argmin(x, -1, keepdim=True, dtype="int32"),
        paddle.argmax(x),
        *paddle.topk(x, 2, axis=1),
        *paddle.topk(x, 3, largest=False),
        paddle.argsort(x[0, 0], descending=True),
    ]


def interpolations(x):
    x = x[:1, :2]
    ways = [("nearest", {}), ("bilinear", {}), ("bilinear", {"align_mode": 1}), ("bicubic", {})]
    ways += [("bilinear", {"align_corners": True}), ("bicubic", {"align_corners": True})]
    targets = [{"size": [9, 4]}, {"scale_factor": [1.5, 2.0]}, {"size": [1, 1]}]
    return [
        *(F.interpolate(x, mode=mode, **way, **target) for mode, way in ways for target in targets),
        F.interpolate(x, paddle.shape(x)[2:] * 2),
        F.interpolate(
            paddle.transpose(x, [0, 2, 3, 1]), [8, 8], mode="bilinear", data_format="NHWC"
        ),
    ]


def movement(x):
    small, picks = x[:, :2, :3, :3], paddle.assign(np.array([2, 0, 2]))
    return [
        paddle.reshape(small, [0, -1, 3]),
        paddle.reshape(small, [paddle.shape(x)[0], -1]),
        paddle.flatten(small, 1, 2),
        paddle.squeeze(small[:, :1], [1, 2]),
        paddle.unsqueeze(small[0], [0, -1, 2]),
        paddle.concat([small, small * 2], -1),
        paddle.stack([small, small * 2], -1),
        *paddle.split(small, [1, -1], 2),
        *paddle.split(small, 2, 1),
        *paddle.unstack(small, 1),
        *paddle.unbind(small, 1),
        x[:, -1, 1:-1, ::2],
        paddle.strided_slice(x, [1, 3], [3, 1], [0, 7], [-2, 3]),
        paddle.flip(small, [1, 3]),
        paddle.roll(small, [1, -2], [2, 3]),
        paddle.expand(small[:, :1], [2, -1, 2, 3, 3]),
        paddle.expand_as(small[:, :1], small),
        paddle.tile(small, [2, 1]),
        *paddle.meshgrid(x[0, 0, 0], x[0, 0, :, 0]),
        paddle.gather(small, picks, 2),
        paddle.gather_nd(x, paddle.assign(np.array([[0, 1], [1, 3]]))),
        paddle.index_select(small, picks, 3),
        F.embedding(picks, weight(4, 3), padding_idx=0),
        paddle.static.setitem(small * 1, (slice(None), 1, slice(0, 3, 2)), 7.5),
        paddle.static.setitem(small * 1, (..., slice(1, None)), x[:, :2, :3, :2] * 2),
        paddle.take_along_axis(small, paddle.argsort(small, 2)[:, :, :2], 2, broadcast=False),
        paddle.tril(small),
        paddle.triu(small, 1),
        paddle.assign(small),
        F.pixel_shuffle(x[:1, :, :2], 2),
        *(
            F.pad(small, [1, 2, 0, 1], mode, 0.5)
            for mode in ("constant", "reflect", "replicate", "circular")
        ),
        F.pad(small, [0, 0, 1, 0, 0, 1, 1, 1]),
    ]


def creation(x):
    row = x[0, 0, 0]
    return [
        row + paddle.full([7], 2.5),
        paddle.full(paddle.shape(x)[:2], 3, "int64"),
        paddle.full_like(row, -np.inf),
        paddle.zeros_like(row, "int32"),
        row * paddle.arange(0, 14, 2, "float32"),
        row * paddle.linspace(0, 1, 7),
        row + paddle.assign(normal(7)),
    ]


def sampling(x):
    grid = paddle.tanh(paddle.transpose(x[:, :2, :3], [0, 2, 3, 1]))
    return [
        paddle.cumsum(x[0, 0], 1),
        paddle.nonzero(x[0, 0] > 1),
        F.grid_sample(x, grid),
        F.grid_sample(x[:, :, :4], paddle.floor(grid * 12) / 8, "nearest", "reflection", False),
    ]


def recurrent(x):
    x = x[:, 0]
    out, (hidden, cell) = paddle.nn.LSTM(7, 3, 2, "bidirect")(x)
    return [
        out,
        hidden,
        cell,
        *paddle.nn.GRU(7, 3)(x),
        *paddle.nn.SimpleRNN(7, 3, activation="relu")(x),
    ]


def detection(x):
    feature, image = x[:, :, :2, :3], x
    anchors = {
        "min_sizes": [2.0, 3.0],
        "max_sizes": [4.0, 5.0],
        "aspect_ratios": [2.0],
        "flip": True,
    }
    priors, variances = vision.prior_box(feature, image, **anchors, clip=True)
    other = vision.prior_box(
        feature, image, **anchors, steps=[2.0, 3.0], min_max_aspect_ratios_order=True
    )[0]
    flat, spread = paddle.reshape(priors, [-1, 4]), paddle.reshape(variances, [-1, 4])
    offsets = paddle.reshape(paddle.tile(x[:, :, :, :4], [1, 2, 1, 1]), [2, 48, 4])
    sizes = paddle.assign(np.array([[60, 70], [90, 50]], np.int32))
    head = paddle.reshape(x, [2, 14, 3, 4])
    return [
        priors,
        other,
        vision.box_coder(flat, spread, offsets, "decode_center_size"),
        vision.box_coder(flat, [0.1, 0.1, 0.2, 0.2], flat[:3], "encode_center_size", False),
        *vision.yolo_box(head, sizes, [5, 8, 12, 9], 2, 0.4, 8, scale_x_y=1.1),
        *vision.yolo_box(head, sizes, [5, 8, 12, 9], 1, 0.4, 8, False, iou_aware=True),
    ]


def suppression(x):
    corners = paddle.reshape(x[:, :, :, :2], [2, 24, 2])
    boxes = paddle.concat([corners, corners + 1.5], 2)
    inputs = {
        "BBoxes": boxes,
        "Scores": F.sigmoid(
            paddle.transpose(paddle.reshape(x[:, :, :, 2:5], [2, 24, 3]), [0, 2, 1])
        ),
    }
    limits = {"nms_top_k": 12, "keep_top_k": 9, "nms_threshold": 0.3}
    integers = {"Index": "int32", "NmsRoisNum": "int32"}
    return [
        *raw("multiclass_nms", inputs, score_threshold=0.4, **limits),
        *raw("multiclass_nms", inputs, score_threshold=1.0, **limits),
        *raw(
            "multiclass_nms2",
            inputs,
            ["Out", "Index"],
            integers,
            score_threshold=0.2,
            normalized=False,
            **limits,
        ),
        *raw(
            "multiclass_nms3",
            inputs,
            ["Out", *integers],
            integers,
            score_threshold=0.4,
            background_label=-1,
            **limits,
        ),
    ]


def legacy(x):
    small, one, shaped = x[:, :2, :3, :3], {"X": x[:1, :2]}, ["Out", "XShape"]
    ids = paddle.assign(np.array([[2], [0]]))
    return [
        *raw("mul", {"X": small, "Y": weight(9, 2)}, x_num_col_dims=2),
        *raw("matmul", {"X": small, "Y": small}, transpose_X=True, alpha=0.5),
        *raw(
            "fc",
            {"Input": small, "W": weight(9, 5), "Bias": weight(5)},
            in_num_col_dims=2,
            activation_type="relu",
        ),
        *raw("elementwise_add", {"X": small, "Y": weight(2, 3)}, axis=1),
        *raw("lrn", {"X": x}, ["Out", "MidOut"], n=3, alpha=0.1, k=1.5, is_test=True),
        raw("norm", {"X": small}, ["Out", "Norm"], axis=1)[0],
        *raw(
            "affine_channel",
            {"X": small, "Scale": weight(2), "Bias": weight(2)},
            data_layout="NCHW",
        ),
        *raw("shuffle_channel", {"X": x[:1]}, group=2),
        *raw("pool2d", {"X": x}, pooling_type="max", ksize=[1, 1], global_pooling=True),
        *raw("nearest_interp", one, scale=1.5, interp_method="nearest", align_corners=False),
        *raw("nearest_interp", one, out_h=9, out_w=4, interp_method="nearest", align_corners=True),
        *raw("bilinear_interp", one, scale=1.5, align_corners=False, align_mode=0),
        *raw("bicubic_interp", one, out_h=8, out_w=9, interp_method="bicubic", align_corners=False),
        *raw("linear_interp", {"X": x[0]}, out_w=9, interp_method="linear"),
        *raw("trilinear_interp", {"X": x[None]}, scale=1.5, interp_method="trilinear"),
        *raw("reshape", {"X": small}, shape=[0, -1]),
        *raw("transpose", {"X": small}, axis=[3, 0, 1, 2]),
        *raw("flatten2", {"X": small}, shaped, axis=2),
        *raw("expand", {"X": small}, expand_times=[1, 2, 1, 1]),
        *raw("top_k", {"X": small}, ["Out", "Indices"], {"Indices": "int64"}, k=2),
        *raw("lookup_table", {"Ids": ids, "W": weight(3, 2)}),
        *raw("fill_zeros_like", {"X": small}),
        *raw(
            "fill_constant_batch_size_like",
            {"Input": x},
            shape=[3, -1],
            output_dim_idx=1,
            value=2.0,
            dtype=5,
        ),
        *raw("mean", {"X": small}),
        *raw("prelu", {"X": small, "Alpha": weight(1, 2, 3, 3)}, mode="element"),
        *raw("share_data", {"X": small}),
    ]


def quantizers(x):
    x, scale, scaled = x[0, :2] * 2, paddle.assign(np.float32([2.5])), ["Out", "OutScale"]
    peaks, zero = paddle.assign(np.float32([1.5, 3])), paddle.assign(np.float32([0]))
    tested = {"X": x, "InScale": scale}
    linear = {"Scale": peaks, "ZeroPoint": zero}
    (codes,) = raw("quantize_linear", {"X": x, **linear}, ["Y"], quant_axis=0)
    (shifted,) = raw("fake_quantize_moving_average_abs_max", tested, scaled, is_test=True)[:1]
    return [
        codes,
        *raw("dequantize_linear", {"X": codes, **linear}, ["Y"], quant_axis=0),
        raw("fake_quantize_range_abs_max", tested, scaled, is_test=True, bit_length=4)[0],
        *raw("fake_dequantize_max_abs", {"X": shifted, "Scale": scale}, max_range=127.0),
        *raw(
            "fake_channel_wise_dequantize_max_abs",
            {"X": shifted, "Scales": [peaks]},
            quant_bits=[8],
        ),
        raw("fake_quantize_dequantize_moving_average_abs_max", tested, scaled, is_test=True)[0],
        raw("fake_quantize_dequantize_abs_max", {"X": x}, scaled)[0],
        raw(
            "fake_channel_wise_quantize_dequantize_abs_max",
            {"X": weight(3, 4)},
            scaled,
            quant_axis=1,
        )[0],
        raw("moving_average_abs_max_scale", {"X": x}, scaled, is_test=True)[0],
    ]


def backward_slices(x):
    row = x[0, 0]
    return [
        x[:, ::-1, 5:1:-2, -2::-3],
        row[:, 3::-1],
        row[:, 4:-8:-1],
        paddle.strided_slice(row, [1], [5], [-9], [-1]),
        paddle.static.setitem(row * 1, (slice(None), slice(None, None, -1)), x[1, 1]),
        paddle.static.setitem(row * 1, (slice(1, 3), None, 2), x[1, 1, :2, :1]),
    ]


def other_types(x):
    real = F.relu(x[0, 0])
    whole = paddle.cast(x[0, 1] * 2, "int64")
    logic = paddle.logical_and, paddle.logical_or, paddle.logical_xor
    return [
        *(f(whole, whole - 1) for f in logic),
        *(
            f(real > 0, whole > 0)
            for f in (paddle.bitwise_and, paddle.bitwise_or, paddle.bitwise_xor)
        ),
        paddle.logical_not(real),
        paddle.any(real, 1),
        paddle.all(whole, 1),
        paddle.greater_than(real > 0, whole > 0),
        paddle.exp(whole),
        paddle.sum(real * 3, 1, dtype="int64"),
        paddle.sum(whole, 1, dtype="float32"),
        paddle.floor_divide(whole, paddle.full([1], -3, "int64")),
    ]


def roundings(x):
    whole = paddle.cast(paddle.cast(x[0, 0] * 9, "int64"), "float32")
    tenth, image = paddle.full([1], 0.1), paddle.tile(x[:1, :1], [1, 1, 3, 4])[:, :, :14, :26]
    return [
        paddle.round(whole / 2),
        *([paddle.round(x[0, 0] * 10, decimals=1)] if PIR else []),
        paddle.remainder(whole, tenth),
        paddle.remainder(x[0, 0] * 1e9, x[0, 1]),
        paddle.floor_divide(whole, tenth),
        F.softplus(x[0, 0] * 3, 2.0, 1.0),
        x[0, 0, 0, 0] + paddle.arange(0, 0.6, 0.1, "float32"),
        F.interpolate(image, size=[46, 22]),
        *(F.interpolate(x[:1, :1], scale_factor=1.1, mode=m) for m in ("nearest", "bilinear")),
    ]


def odd_pools(x):
    x = x[:1, :2]
    return [
        F.avg_pool2d(x, 2, 1, [0, 1, 0, 1], exclusive=False),
        F.avg_pool2d(x, 4, 2, "SAME", exclusive=False),
        F.avg_pool2d(x, [7, 3], 2, exclusive=False),
        F.avg_pool2d(x, 2, 3, 2, exclusive=False),
        F.max_pool2d(x, 8, 3),
    ]


def scalars(x):
    one = x[0, 0, 0, 0]
    return [
        paddle.sum(one, 0),
        paddle.max(one, -1, keepdim=True),
        paddle.argmax(one),
        F.softmax(one),
        paddle.cumsum(one, 0),
        paddle.squeeze(one, 0),
        paddle.flip(one, []),
        paddle.transpose(one, []),
        F.prelu(one, weight(1)),
        paddle.topk(one, 1)[0],
    ]


def statistics_of_the_batch(x):
    norm = paddle.nn.BatchNorm2D(4, use_global_stats=False)
    norm.eval()
    return [norm(x)]


CASES = [convolutions, pools, norms, activations, arithmetic, reductions, interpolations]
CASES += [movement, creation, sampling, detection, recurrent]
CASES += [backward_slices, other_types, roundings, odd_pools, scalars]
CASES += [statistics_of_the_batch] if PIR else [suppression, legacy, quantizers]
CASES += RARE_CALLS


def tensor_arrays(x):
    def step(i, h, parts):
        h = paddle.tanh(h) + 1
        return i + 1, h, paddle.tensor.array_write(h, i, parts)

    first, one = paddle.zeros([1], "int64"), paddle.ones([1], "int64")
    start = [first, x[0, 0], paddle.tensor.create_array("float32")]
    _, _, parts = paddle.static.nn.while_loop(lambda i, *_: i < 3, step, start)
    paddle.tensor.array_write(x[0, 1], one, parts)
    return [
        paddle.tensor.array_read(parts, one + 1),
        paddle.tensor.array_length(parts),
        paddle.tensor.manipulation.tensor_array_to_tensor(parts, axis=1)[0],
        *paddle.nn.RNN(paddle.nn.GRUCell(7, 5))(x[:, 0]),
        *paddle.nn.RNN(paddle.nn.SimpleRNNCell(7, 3), is_reverse=True)(x[:, 1]),
    ]


CASES += [tensor_arrays]


def export(case):
    main, startup, x = paddle.static.Program(), paddle.static.Program(), normal(2, 4, 6, 7)
    with paddle.static.program_guard(main, startup):
        data = paddle.static.data("x", [-1, 4, 6, 7])
        outputs = case(data)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(startup)
    with tempfile.TemporaryDirectory() as folder:
        paddle.static.save_inference_model(
            f"{folder}/model", [data], outputs, executor, program=main, clip_extra=False
        )
        program, _, fetches = paddle.static.load_inference_model(f"{folder}/model", executor)
        expected = executor.run(program, {"x": x}, fetches, return_numpy=False)
        files = {
            path.name: np.frombuffer(scrubbed(path), np.uint8) for path in Path(folder).iterdir()
        }
    entries = files | {"x": x} | {f"out{i}": np.array(value) for i, value in enumerate(expected)}
    return {f"{case.__name__}/{name}": value for name, value in entries.items()}


def scrubbed(path):
    """Without the Python call stacks that Paddle stores with each operator."""
    if path.suffix != ".pdmodel":
        return path.read_bytes()
    program = paddle.base.proto.framework_pb2.ProgramDesc.FromString(path.read_bytes())
    for op in (op for block in program.blocks for op in block.ops):
        for attribute in [a for a in op.attrs if a.name == "op_callstack"]:
            op.attrs.remove(attribute)
    return program.SerializeToString()


if __name__ == "__main__":
    paddle.enable_static()
    paddle.seed(0)
    arrays = {name: value for case in CASES for name, value in export(case).items()}
    np.savez_compressed(
        Path(__file__).with_name(f"paddle_{'pir' if PIR else 'pdmodel'}.npz"), **arrays
    )
