"""Importers against what paddlepaddle computed, and Paddle-Lite's operators against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import lite_mlu
from lite_mlu.expansions import expansions
from lite_mlu.support import placements, supported
from support.graphs import TINY_CHIP, assert_close, floats, integers, only
from support.paddle_programs import EXPORTED, KERNEL, Program, unpack

X = floats(3, 2, 4, 5)
ON_THE_HOST = {
    name for row in supported() if row.family == "Paddle" and row.rules for name in row.types
}
# Without the chip's formats the products go to the host, and with large subgraphs all does.
PLACES = [{}, {"overrides": TINY_CHIP}, {"chip": "mlu270"}, {"min_subgraph_size": 10_000}]


def rounded_away(x):
    return np.clip(np.trunc(x + np.copysign(0.5, x)), -127, 127)


def lite_int8_fc(p):
    codes, steps, bias = integers(np.int8, 20, 6), np.abs(floats(6)) / 100, floats(6)
    x = p.add("calib", Input="x", scale=0.02, **{KERNEL: "calib/fp32_to_int8/4/2/1"})
    scales = {
        "Input0_scale": [0.02],
        "W0_scale": steps.tolist(),
        "Out0_scale": [0.03],
        KERNEL: "fc/int8out/4/2/1",
    }
    y = p.add(
        "fc",
        Input=x,
        W=codes,
        Bias=bias,
        enable_int8=True,
        in_num_col_dims=2,
        activation_type="relu",
        **scales,
    )
    real = np.maximum(rounded_away(X / 0.02).reshape(3, 2, 20) * 0.02 @ (codes * steps) + bias, 0)
    return p.add("calib_once", Input=y, scale=0.03, **{KERNEL: "calib/int8_to_fp32"}), rounded_away(
        real / 0.03
    ) * 0.03


def lite_sparse_conv(p):
    """Three filters: both channels, none, and the second. Each list is padded to four entries."""
    step = 4 * 4 * 5
    y = p.add(
        "sparse_conv2d",
        slot="Output",
        Input="x",
        NonZeroWeights=np.float32([2, 3, 0, 0, 5, 0, 0, 0]),
        OcNonZeros=np.int32([2, 4, 5]),
        Diffs=np.int32([step, step, 0, step, 0, 0, 0, 0]),
        first_ic=0,
    )
    return y, np.einsum("nchw,oc->nohw", X, [[2, 3], [0, 0], [0, 5]])


def lite_sparse_conv_in_pairs(p):
    y = p.add(
        "sparse_conv2d",
        slot="Output",
        Input="x",
        NonZeroWeights=np.float32([2, 3, 5, 7]),
        OcNonZeros=np.int32([1, 3, 0]),
        Diffs=np.int32([-80, 80, 0]),
        first_ic=1,
        flag_semi=1,
    )
    return y, np.einsum("nchw,oc->nohw", X, [[0, 2], [0, 3], [5, 7]])


def lite_int8_conv(p):
    codes = integers(np.int8, 3, 2, 1, 1)
    x = p.add("calib", Input="x", scale=0.02, **{KERNEL: "calib/fp32_to_int8"})
    settings = {
        "input_scale": 0.02,
        "weight_scale": [0.1],
        KERNEL: "conv2d/fp32_out",
        "with_act": True,
    }
    y = p.add(
        "conv2d",
        slot="Output",
        Input=x,
        Filter=codes,
        enable_int8=True,
        act_type="relu6",
        **settings,
    )
    return y, np.clip(
        np.einsum("nchw,oc->nohw", rounded_away(X / 0.02), codes[..., 0, 0]) * 0.002, 0, 6
    )


def weight_only(p):
    codes, steps = integers(np.int16, 40, 3), [1e-4, 2e-4, 5e-5]
    return p.add("mul", X="x", Y=codes, w0_quant_scale=steps), X.reshape(3, 40) @ (codes * steps)


def fake_quantized_product(p):
    codes, peaks, peak = (
        integers(np.int8, 5, 3).astype(np.float32),
        np.float32([1, 2, 3]),
        np.float32([2]),
    )
    x = p.add("fake_quantize_range_abs_max", X="x", InScale=peak)
    y = p.add(
        "fake_channel_wise_dequantize_max_abs",
        X=p.add("matmul_v2", X=x, Y=codes),
        Scales=peaks,
        x_num_col_dims=3,
    )
    p.block.ops[-1].inputs[-1].variables.append(p.weight(peak))
    return y, rounded_away(X * 63.5) @ codes * peaks * 2 / 127**2


def onednn(p):
    codes = p.add("quantize", slot="Output", Input="x", Scale=60.0, Shift=100.0)
    again = p.add(
        "requantize",
        slot="Output",
        Input=codes,
        Scale_in=60.0,
        Scale_out=30.0,
        Shift_in=100.0,
        Shift_out=20.0,
    )
    expected = np.clip(np.rint((np.clip(np.rint(X * 60 + 100), 0, 255) - 100) / 2 + 20), 0, 255)
    return p.add("dequantize", slot="Output", Input=again, Scale=30.0, Shift=20.0), (
        expected - 20
    ) / 30


def onednn_bfloat16(p):
    codes = p.add("quantize", slot="Output", Input="x", Scale=3.0, bfloat16=True)
    return p.add("dequantize", slot="Output", Input=codes), (X * 3).astype(ml_dtypes.bfloat16)


def fused_arithmetic(p):
    y, expected = "x", X
    functions = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
    for name, function in (
        functions | {"max": np.maximum, "min": np.minimum, "pow": np.power}
    ).items():
        other = np.float32([0.5, 2] if name != "max" else [0.1, 0.2])
        y = p.add(f"fusion_elementwise_{name}_activation", X=y, Y=other, axis=1, act_type="relu")
        expected = np.maximum(function(expected, other[:, None, None]), 0)
    return y, expected


def old_names(p):
    y = "x"
    for kind in ("io_copy", "io_copy_once", "layout", "layout_once"):
        y = p.add(kind, Input=y)
    ones = np.ones(2, np.float32)
    y = p.add("sync_batch_norm", slot="Y", X=y, Mean=ones, Variance=ones * 4, epsilon=0.0)
    y = p.add("pad2d", X=y, paddings=[1, 0, 2, 1], mode="edge")
    y = p.add("squeeze", X=p.add("unsqueeze", X=y, axes=[1]), axes=[1])
    y = p.add("unbind", X=p.add("unsqueeze", X=p.add("flatten", X=y, axis=2), axes=[0]))
    return y, np.pad((X - 1) / 2, [(0, 0), (0, 0), (1, 0), (2, 1)], "edge").reshape(6, -1)


def parameters_that_only_a_run_gives(p):
    peak = p.add("reduce_max", X="x", reduce_all=True)
    y = p.add("fake_quantize_dequantize_abs_max", X=p.add("scale", X="x", ScaleTensor=peak))
    count = p.add("cast", X=p.add("ceil", X=peak), out_dtype=2)
    top = np.abs(X).max() * X.max()
    expected = rounded_away(X * X.max() / top * 127) * top / 127
    return p.add("top_k_v2", X=y, K=count), -np.sort(-expected)[..., : int(np.ceil(X.max()))]


def a_name_written_twice(p):
    first = p.add("relu", out="t", X="x")
    kept = p.add("scale", X=first, scale=3.0)
    p.add("tanh", out="t", X="t")
    return p.add("elementwise_add", X=kept, Y="t"), 3 * np.maximum(X, 0) + np.tanh(np.maximum(X, 0))


def weight_only_with_a_bias(p):
    """opt gives each element of a bias its own step."""
    codes, bias = integers(np.int8, 5, 3), np.int16([32767, -32767, 32767])
    steps, bias_steps = [0.01, 0.02, 0.03], [1e-5, 2e-5, 3e-5]
    scales = {"w0_quant_scale": steps, "w1_quant_scale": bias_steps}
    y = p.add("fc", Input="x", W=codes, Bias=bias, op_type="matmul_v2", in_num_col_dims=1, **scales)
    return y, X @ (codes * steps) + bias * bias_steps


def lite_float16(p):
    w = np.float32([[[[0.5]], [[2]]]])
    x = p.add("calib", Input="x", **{KERNEL: "calib/fp32_to_fp16"})
    y = p.add("conv2d", slot="Output", Input=x, Filter=w, w0_fp16="fp16")
    expected = (X.astype(np.float16) * w).sum(1, keepdims=True).astype(np.float16)
    return p.add("calib", Input=y, **{KERNEL: "calib/fp16_to_fp32"}), expected


WRITTEN = [
    weight_only_with_a_bias,
    lite_float16,
    lite_int8_fc,
    lite_int8_conv,
    lite_sparse_conv,
    lite_sparse_conv_in_pairs,
    weight_only,
    fake_quantized_product,
    onednn,
    onednn_bfloat16,
]
WRITTEN += [fused_arithmetic, old_names, parameters_that_only_a_run_gives, a_name_written_twice]


def run_as_ops_says(folder, feeds, options):
    """`lite-mlu ops` and the list of supported operators agree with what a run does."""
    model = lite_mlu.load(folder, **options)
    told = placements(model, [model.plan({"x": feeds["x"].shape}, or_part=True)])
    result = model.run(feeds)
    on_host = {op.name for op in result.report.host_ops}
    assert all(
        (row.place == "host") == (row.name in on_host)
        for row in told
        if "run time" not in row.place
    )
    if not options:
        kinds = {
            op.kind.removeprefix("paddle.") for op in model.network.operators if op.name in on_host
        }
        assert kinds <= ON_THE_HOST
    return result


@pytest.mark.parametrize("options", PLACES)
@pytest.mark.parametrize(("form", "case"), EXPORTED)
def test_exported_models(form, case, options, tmp_path):
    feeds, expected = unpack(form, case, tmp_path)
    for got, want in zip(
        run_as_ops_says(tmp_path, feeds, options).outputs.values(), expected, strict=True
    ):
        assert_close(got, want)


@pytest.mark.parametrize("options", PLACES)
@pytest.mark.parametrize("build", WRITTEN)
def test_written_models(build, options, tmp_path):
    program = Program(X)
    out, expected = build(program)
    result = run_as_ops_says(program.write(tmp_path, out), program.feeds, options)
    assert_close(only(result.outputs), expected.astype(np.float32))
    if build in (lite_int8_fc, lite_int8_conv, fake_quantized_product) and not options:
        assert result.report.macs.keys() == {"int8"}


@pytest.mark.parametrize("options", [{}, {"min_subgraph_size": 10_000}])
def test_an_empty_batch_through_an_rnn(options, tmp_path):
    feeds, expected = unpack("pdmodel", "recurrent", tmp_path)
    first, *_ = lite_mlu.load(tmp_path, **options).run({"x": feeds["x"][:0]}).outputs.values()
    assert first.shape == (0, *expected[0].shape[1:])


def test_every_importer_is_tested(tmp_path_factory):
    kinds = set()
    for form, case in EXPORTED:
        unpack(form, case, folder := tmp_path_factory.mktemp(case))
        kinds |= {op.kind for op in lite_mlu.load(folder).network.operators}
    for build in WRITTEN:
        build(program := Program(X))
        kinds |= {f"paddle.{op.type}" for op in program.block.ops}
    assert {kind for kind in expansions() if kind.startswith("paddle.")} - kinds == set()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"Scale": 0.0}, "Scale must not be 0"), ({"Shift": 256.0}, "0 to 255")],
)
def test_onednn_settings_are_checked(settings, message, tmp_path):
    program = Program(X)
    program.write(tmp_path, program.add("quantize", slot="Output", Input="x", **settings))
    with pytest.raises(lite_mlu.Error, match=message):
        lite_mlu.load(tmp_path).run(program.feeds)


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("relu", {"ceiling": 6.0}, "its attribute ceiling = 6.0"),
        ("relu", {"Y": "x"}, "its input Y"),
        ("elementwise_add", {"Y": "x", "Scale_out": 0.5}, "its attribute Scale_out = 0.5"),
        ("pad2d", {"paddings": [1] * 4, "mode": "mirror"}, "its attribute mode = 'mirror'"),
        ("softmax", {"axis": "last"}, "axis is 'last', not of type int"),
        ("cast", {"out_dtype": 23}, "its attribute out_dtype = 23"),
        ("bitwise_not", {}, "float"),
    ],
)
def test_what_an_importer_does_not_handle_is_refused(kind, given, message, tmp_path):
    program = Program(X)
    program.write(tmp_path, program.add(kind, X="x", **given))
    with pytest.raises(lite_mlu.Error, match=message):
        lite_mlu.load(tmp_path).run(program.feeds)
