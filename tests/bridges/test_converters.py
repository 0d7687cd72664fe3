"""Each converter against onnxruntime, on the default chip and on one that forces many tiles."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import lite_mlu
from mlu_bridges.registry import converters
from support.graphs import Net, check, floats, integers, only

X, IMAGE = floats(2, 5, 19), floats(2, 6, 9, 8)
POSITIVE, WHOLE = np.abs(X) + 0.1, integers(np.int8, 2, 5, 19).astype(np.int64)
BYTES, NOTHING = integers(np.uint8, 2, 6, 9, 8), np.zeros(0, np.float32)
UNARY = """Neg Abs Exp Erf Sin Cos Floor Ceil Round Sign Reciprocal Relu LeakyRelu ThresholdedRelu
Elu Selu Celu Sigmoid HardSigmoid HardSwish Tanh Softplus Softsign Mish Gelu Identity Dropout
Transpose Flatten Softmax LogSoftmax LpNormalization Trilu ArgMax ArgMin"""
REDUCTIONS = "Sum Mean Prod Max Min L1 L2 SumSquare LogSumExp"


class Fed:
    """An input of the model, where a bare array would be a weight."""

    def __init__(self, array):
        self.array = array


def case(kind, x, *inputs, **attributes):
    return pytest.param(kind, [Fed(x), *inputs], attributes, id=kind)


CASES = [
    *(case(kind, X) for kind in UNARY.split()),
    *(case(kind, POSITIVE) for kind in ("Sqrt", "Log", "ReduceLogSum")),
    *(
        case(kind, X, Fed(floats(5, 1)))
        for kind in ("Add", "Sub", "Mul", "Div", "Min", "Max", "PRelu")
    ),
    *(case(kind, WHOLE, np.int64([7] * 18 + [-3])) for kind in ("Add", "Mul", "Div", "Mod", "Max")),
    *(case(kind, X, floats(19), Fed(floats(2, 1, 1))) for kind in ("Sum", "Mean")),
    *(
        case(k, WHOLE % 3, Fed(WHOLE[0] % 2))
        for k in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    ),
    *(case(kind, X > 0, X[0] > 1) for kind in ("And", "Or", "Xor")),
    *(case(f"Reduce{name}", X, [0, -1], keepdims=0) for name in REDUCTIONS.split()),
    case("ReduceSum", floats(90, 500)),
    case("ReduceSum", WHOLE, [1]),
    case("ReduceMax", X, noop_with_empty_axes=1),
    case("ArgMax", WHOLE.astype(np.int32) % 4, axis=2, select_last_index=1, keepdims=0),
    case("TopK", X.round(), [4], axis=-1, outputs=2),
    case("TopK", WHOLE, [2], axis=1, largest=0, outputs=2),
    case("TopK", floats(2, 900, 2).round(1), [3], axis=1, outputs=2),
    case("TopK", np.full(70, 2**31 - 1, np.int32), [8], largest=0, outputs=2),
    case("Not", X > 0),
    case("IsNaN", np.where(X > 0, np.nan, X)),
    case("Where", X > 0, Fed(X), -np.inf),
    case("Mod", X, 0.7, fmod=1),
    case("Pow", POSITIVE, floats(19)),
    case("Pow", X, 3.0),
    case("Gelu", X, approximate="tanh"),
    case("Swish", X, alpha=0.5, opset=24),
    case("Clip", X, None, 0.5),
    case("Clip", X, min=-0.5, max=0.25, opset=9),
    *(
        case("Cast", X * 50, to=to)
        for to in (TensorProto.INT32, TensorProto.BOOL, TensorProto.FLOAT16)
    ),
    case("Cast", WHOLE * 1000, to=TensorProto.INT8),
    case("CastLike", WHOLE, X),
    case("Softmax", X, axis=1, opset=11),
    case("Softmax", floats(2, 3000)),
    case("MatMul", X, floats(19, 70)),
    case("MatMul", X, floats(19)),
    case("MatMul", floats(19), Fed(floats(3, 19, 4))),
    case("MatMul", floats(2, 1, 5, 19), Fed(floats(3, 19, 4))),
    case(
        "Gemm", floats(19, 5), floats(7, 19), floats(5, 1), transA=1, transB=1, alpha=0.5, beta=2.0
    ),
    case("Gemm", floats(5, 19), Fed(floats(19, 7)), Fed(floats(7))),
    case(
        "MatMulInteger",
        integers(np.uint8, 3, 3001),
        integers(np.uint8, 3001, 5),
        np.uint8(3),
        np.uint8(1),
    ),
    case(
        "MatMulInteger",
        BYTES,
        Fed(integers(np.uint8, 8, 5)),
        Fed(np.array(9, np.uint8)),
        integers(np.uint8, 5),
    ),
    case("Conv", IMAGE, floats(20, 6, 3, 2), floats(20), strides=[2, 1], pads=[1, 0, 2, 1]),
    case("Conv", IMAGE, floats(4, 3, 2, 2), group=2, dilations=[2, 3]),
    case("Conv", IMAGE, floats(6, 1, 3, 3), group=6, auto_pad="SAME_LOWER", strides=[2, 2]),
    case("Conv", IMAGE, floats(5, 6, 1, 1), strides=[2, 3]),
    case("Conv", IMAGE, floats(5, 6, 1, 1), pads=[0, 0, 1, 1]),
    case("Conv", IMAGE, Fed(floats(2, 6, 9, 8)), Fed(floats(2))),
    case("Conv", X, floats(3, 5, 4), auto_pad="SAME_UPPER"),
    case("Conv", floats(1, 2, 4, 5, 4), floats(3, 2, 2, 3, 2), pads=[1] * 6),
    case(
        "ConvInteger",
        BYTES,
        integers(np.uint8, 6, 1, 3, 3),
        np.uint8(200),
        np.uint8(7),
        pads=[1] * 4,
        group=6,
    ),
    case(
        "ConvInteger",
        BYTES,
        integers(np.uint8, 4, 6, 3, 3),
        Fed(np.array(9, np.uint8)),
        pads=[1, 0, 0, 2],
    ),
    case(
        "ConvTranspose",
        IMAGE,
        floats(6, 2, 3, 4),
        floats(4),
        strides=[2, 3],
        group=2,
        output_padding=[1, 2],
    ),
    case("ConvTranspose", IMAGE, floats(6, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", X, floats(5, 2, 2), strides=[4], dilations=[2], pads=[1, 0]),
    case("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 3], pads=[1, 1, 0, 1], ceil_mode=1),
    case("MaxPool", BYTES, kernel_shape=[2, 2], dilations=[2, 2]),
    case("MaxPool", floats(1, 2, 40, 40), kernel_shape=[39, 38]),
    case(
        "AveragePool",
        IMAGE,
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
        ceil_mode=1,
        count_include_pad=1,
    ),
    case("AveragePool", floats(1, 2, 5, 6, 4), kernel_shape=[2, 3, 2], auto_pad="SAME_UPPER"),
    case("GlobalAveragePool", IMAGE),
    case("GlobalMaxPool", X),
    case(
        "BatchNormalization", IMAGE, floats(6), floats(6, seed=1), floats(6, seed=2), floats(6) ** 2
    ),
    case(
        "LayerNormalization", X + 100, floats(5, 19), floats(19), axis=1, outputs=3, tolerance=2e-4
    ),
    case("TensorScatter", X, Fed(floats(2, 2, 19)), Fed(np.array([3, 0])), opset=24),
    case("RotaryEmbedding", floats(2, 3, 5, 8), *floats(2, 2, 5, 4), opset=23),
    case(
        "RotaryEmbedding",
        floats(2, 5, 24),
        *floats(2, 9, 3),
        Fed(np.arange(10).reshape(2, 5) % 9),
        num_heads=3,
        rotary_embedding_dim=6,
        interleaved=1,
        opset=23,
    ),
    case("RMSNormalization", X, floats(19), opset=23),
    case("SimplifiedLayerNormalization", X, floats(19)),
    case("InstanceNormalization", IMAGE, floats(6), floats(6, seed=1)),
    case("GroupNormalization", IMAGE, floats(6), floats(6, seed=1), num_groups=3),
    case("LRN", IMAGE, size=3, alpha=0.5),
    case("Reshape", X, [0, -1, 5]),
    case("Squeeze", X[:, :1], [1]),
    case("Unsqueeze", X, axes=[0, -1], opset=11),
    case("Expand", X[:, :1], [3, 1, 4, 1]),
    case("Tile", X, [2, 1, 3]),
    case("Slice", X, [-1, -99], [-99, 99], [2, 1], [-3, 2]),
    case("Split", X, axis=2, num_outputs=3, outputs=3),
    case("DepthToSpace", floats(1, 8, 2, 3), blocksize=2),
    case("SpaceToDepth", floats(1, 3, 4, 6), blocksize=2),
    case("Concat", X, floats(2, 1, 19), Fed(X[:, :0]), axis=1),
    case("Gather", X, Fed(np.int32([[1, -1], [0, 18]])), axis=2),
    case("Gather", X, np.int64(-2), axis=1),
    case("GatherND", X, Fed(np.int64([[[1, -1], [0, 4]]]))),
    case("GatherND", X, np.int64([[[4], [0], [-2]], [[1], [1], [3]]]), batch_dims=1),
    case("Einsum", IMAGE, Fed(floats(2, 3, 9, 8)), equation="bqhd, bkhd -> bhqk"),
    case("Einsum", X, floats(5, 19, 4), equation="bij,ijk->kb"),
    case("GatherElements", X, Fed(WHOLE[:, :3] % 5), axis=1),
    case("Pad", X, [1, -1, 2, 0], 1.5, [1, 2]),
    *(case("Pad", X, [0, 2, 1, 0, 1, 3], mode=mode) for mode in ("reflect", "edge", "wrap")),
    *(
        case("Resize", IMAGE, None, np.float32([1, 1, 1.7, 0.6]), mode=m)
        for m in ("nearest", "linear", "cubic")
    ),
    case(
        "Resize",
        IMAGE,
        None,
        None,
        [2, 6, 4, 13],
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
    case("Resize", IMAGE, None, None, [2, 6, 4, 3], mode="linear", antialias=1),
    case("Resize", BYTES, NOTHING, NOTHING, [2, 6, 12, 20], nearest_mode="ceil", opset=11),
    case("Resize", IMAGE[:0], None, np.float32([1, 1, 2, 2]), mode="linear"),
    *(
        case(kind, IMAGE, kernel_shape=[10, 3], strides=[2, 2])
        for kind in ("MaxPool", "AveragePool")
    ),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 3.0], opset=7),
    case("QuantizeLinear", WHOLE.astype(np.float32) / 2, 1.0, np.uint8(3)),
    case("QuantizeLinear", X, np.float32([0.1, 1, 2, 0.01, 3]), integers(np.int8, 5)),
    case("DequantizeLinear", BYTES, floats(8), integers(np.uint8, 8), axis=-1),
    case("DequantizeLinear", BYTES, floats(2, 6, 3, 8), axis=2, block_size=4),
    case("DynamicQuantizeLinear", X, outputs=3),
    *(case(kind, X * 3) for kind in ("Atan", "Sinh", "Cosh", "Asinh", "Hardmax", "Shrink")),
    *(case(kind, np.tanh(X)) for kind in ("Tan", "Asin", "Acos", "Atanh")),
    case("Acosh", POSITIVE + 0.9),
    case("Hardmax", X.round(), opset=11),
    case("IsInf", np.where(X > 0, np.inf, X) * np.sign(X[::-1]), detect_negative=0),
    *(case(f"Bitwise{name}", WHOLE, Fed(WHOLE[0] * 99)) for name in ("And", "Or", "Xor")),
    case("BitwiseNot", BYTES),
    *(case("BitShift", BYTES, Fed(BYTES[0] % 8), direction=way) for way in ("LEFT", "RIGHT")),
    case("Pow", WHOLE % 7 - 3, Fed(WHOLE[0] % 9)),
    case("Pow", WHOLE % 99, 0.5),
    case("ReduceSum", X[:, :0], [1]),
    case("CumSum", floats(3, 1100, 2), np.int64(1), reverse=1, exclusive=1),
    case("CumSum", WHOLE, np.int64(-1)),
    case("OneHot", WHOLE[0] % 9 - 4, np.int64(3), np.float32([2, 7]), axis=1),
    case("ReverseSequence", X, Fed(np.int64([2, 5])), time_axis=1, batch_axis=0),
    case("MaxPool", IMAGE.round(), kernel_shape=[3, 2], strides=[2, 2], pads=[1] * 4, outputs=2),
    case("MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 1], storage_order=1, outputs=2),
    case("LpPool", IMAGE, kernel_shape=[2, 3], p=3, pads=[1, 0, 0, 1]),
    case("GlobalLpPool", IMAGE),
    case(
        "MaxUnpool",
        IMAGE[:1, :2, :2, :2],
        Fed(np.arange(0, 32, 4).reshape(1, 2, 2, 2)),
        kernel_shape=[2, 2],
        strides=[2, 2],
    ),
    case("Col2Im", floats(2, 12, 15), [5, 6], [2, 3], strides=[2, 1], pads=[1, 1, 0, 0]),
    *(
        case(
            "ScatterND",
            X,
            given(np.int64([[1, -1], [0, 2], [1, 4]])),
            floats(3, 19),
            reduction=kind,
        )
        for kind in ("none", "add", "mul", "max")
        for given in (Fed, np.asarray)
    ),
    *(
        case(
            "ScatterElements",
            X,
            given(WHOLE[:1, :3, :7] % 5),
            Fed(floats(1, 3, 7)),
            axis=1,
            reduction="min",
        )
        for given in (Fed, np.asarray)
    ),
    case("Scatter", X[0], Fed(np.int64([[4, 0, -2]])), floats(1, 3), opset=9),
    *(
        case(
            "GridSample",
            IMAGE,
            Fed(floats(2, 5, 4, 2) * 1.5),
            mode=mode,
            padding_mode=edges,
            align_corners=corners,
        )
        for mode in ("nearest", "linear", "cubic")
        for edges, corners in (("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1))
    ),
    case("GridSample", floats(1, 2, 3, 4, 5), Fed(floats(1, 2, 3, 2, 3))),
    case("AffineGrid", floats(2, 2, 3), [2, 1, 4, 5]),
    *(
        case(
            "RoiAlign",
            IMAGE,
            Fed(np.abs(floats(5, 4)).cumsum(1) * 4 - 3),
            Fed(np.int64([0, 1, 1, 0, 1])),
            output_height=2,
            output_width=3,
            sampling_ratio=2,
            spatial_scale=0.8,
            coordinate_transformation_mode=mode,
        )
        for mode in ("half_pixel", "output_half_pixel")
    ),
    case(
        "DeformConv",
        IMAGE,
        floats(4, 3, 3, 2),
        Fed(floats(2, 36, 4, 8)),
        floats(4),
        Fed(floats(2, 18, 4, 8)),
        group=2,
        offset_group=3,
        strides=[2, 1],
        pads=[0, 1, 0, 0],
    ),
    case("STFT", floats(2, 70, 1), np.int64(6), floats(20)),
    case("STFT", floats(1, 40, 2), np.int64(8), None, np.int64(16), onesided=0),
    *(
        case("Einsum", x, *map(Fed, others), equation=equation)
        for equation, x, *others in [
            ("...ij,...kj", X, floats(1, 3, 19)),
            ("bii->ib", X[:, :, :5]),
            ("ijk->j", X),
            ("bij,jk,bk->bi", X, floats(19, 3), floats(2, 3)),
            ("ij,k", X[0], floats(4)),
            ("bij,bij->b", WHOLE, WHOLE),
        ]
    ),
    *(
        case(kind, X, floats(1, 3 * n, 19) / 4, floats(1, 3 * n, 3), hidden_size=3)
        for kind, n in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
    ),
]
# onnxruntime has no kernel for these yet.
BY_NUMPY = {
    "Log1p": (np.log1p, []),
    "Expm1": (np.expm1, []),
    "CumProd": (lambda x: x.cumprod(-1), [np.int64(-1)]),
}


@pytest.mark.parametrize(("kind", "inputs", "attributes"), CASES)
def test_converter(kind, inputs, attributes):
    attributes = dict(attributes)
    net, tolerance = Net(attributes.pop("opset", 21)), attributes.pop("tolerance", 2e-5)
    getattr(net, kind)(
        *(net.input(np.asarray(x.array)) if isinstance(x, Fed) else x for x in inputs), **attributes
    )
    check(net, tolerance=tolerance)


@pytest.mark.parametrize("kind", BY_NUMPY)
def test_converter_against_numpy(kind):
    function, others = BY_NUMPY[kind]
    net = Net(onnx.defs.onnx_opset_version())
    getattr(net, kind)(net.input(x := np.abs(floats(3, 40)) ** 0.3 - 0.1), *others)
    result = lite_mlu.load(net.model()).run(net.feeds)
    assert not result.report.host_ops
    np.testing.assert_allclose(only(result.outputs), function(x), rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "tan",
        "arctan",
        "arcsin",
        "arccos",
        "sinh",
        "cosh",
        "arcsinh",
        "arccosh",
        "arctanh",
        "log1p",
        "expm1",
    ],
)
def test_elementary_functions_from_the_least_float_to_the_greatest(name):
    sizes = np.concatenate(
        [np.logspace(-30, 38, 400), np.linspace(0, 3, 301), [89, np.inf, np.nan]]
    )
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    x = x[np.abs(x) < 100] if name == "tan" else x
    net = Net(onnx.defs.onnx_opset_version())
    getattr(net, name.replace("arc", "a").capitalize())(net.input(x))
    with np.errstate(all="ignore"):
        want = getattr(np, name)(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(
        only(lite_mlu.load(net.model()).run(net.feeds).outputs), want, rtol=3e-6
    )


def test_a_large_scatter_sorts_its_updates():
    net = Net()
    places = np.random.default_rng(0).integers(-20_000, 20_000, (3000, 1))
    net.ScatterND(net.input(x := floats(20_000)), net.input(places), net.input(new := floats(3000)))
    result = lite_mlu.load(net.model()).run(net.feeds)
    expected = x.copy()
    expected[places[:, 0]] = new
    np.testing.assert_array_equal(only(result.outputs), expected)
    assert result.report.cycles < 20_000 * 3000 / 1024  # one pass over all pairs


@pytest.mark.parametrize("given", [Fed, np.asarray])
def test_a_scatter_out_of_range_is_refused(given):
    with pytest.raises(lite_mlu.Error, match="out of range"):
        net, places = Net(), given(np.int64([[2]]))
        net.ScatterND(net.input(X), net.input(places.array) if given is Fed else places, X[:1])
        lite_mlu.load(net.model()).run(net.feeds)


def test_every_converter_has_a_case():
    apart = {"LinearAttention"}  # in test_language_operators.py
    assert {case.values[0] for case in CASES} | BY_NUMPY.keys() | apart == {
        kind for kind in converters() if "." not in kind
    }


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "reason"),
    [
        ("Add", [X.astype(np.float64)] * 2, {}, "The chip does not store float64."),
        ("MatMul", [WHOLE[0], WHOLE[0].T], {}, "does not multiply int64 by int64"),
        (
            "Pad",
            [X, np.int64([1] * 6), np.float32([2])],
            {},
            "must be constant. Here input 2 is computed at run time.",
        ),
        ("Det", [X[:, :, :5]], {}, "The chip has no converter for Det."),
    ],
)
def test_what_is_refused_runs_on_the_host_with_a_reason(kind, inputs, attributes, reason):
    net = Net()
    getattr(net, kind)(*map(net.input, inputs), **attributes)
    (refused,) = check(net, host=[kind]).report.host_ops
    assert reason in refused.reason


def test_a_dilated_average_counts_the_overhang_on_the_chip_and_on_the_host():
    net = Net(22)
    window = {"kernel_shape": [2], "dilations": [2], "strides": [2], "ceil_mode": 1}
    net.AveragePool(net.input(np.ones((1, 1, 6), np.float32)), count_include_pad=1, **window)
    for least in (1, 2):
        model = lite_mlu.load(net.model(), min_subgraph_size=least)
        assert only(model.run(net.feeds).outputs).tolist() == [[[1, 1, 0.5]]]


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes"),
    [
        (
            "Attention",
            [floats(2, 4, 5, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6)],
            {"is_causal": 1},
        ),
        (
            "Attention",
            [floats(2, 5, 8)] * 3 + [floats(5, 5) > -1],
            {"q_num_heads": 2, "kv_num_heads": 2},
        ),
        ("RotaryEmbedding", [floats(2, 4, 5, 8), floats(2, 5, 4), floats(2, 5, 4, seed=1)], {}),
        ("MeanVarianceNormalization", [IMAGE], {}),
    ],
)
def test_operators_that_onnx_defines_as_functions(kind, inputs, attributes):
    net = Net(23)
    getattr(net, kind)(*map(net.input, inputs), **attributes)
    check(net)


def test_float16_model():
    net, half = Net(), np.float16
    y = net.Conv(
        net.input(IMAGE.astype(half)), floats(4, 6, 3, 3).astype(half), floats(4).astype(half)
    )
    net.Softmax(net.Sigmoid(y))
    assert check(net, tolerance=2e-3).report.macs.keys() == {"float16"}


ONE = np.float32([1.5])
SMALLEST = [
    *(case(kind, ONE.reshape(())) for kind in UNARY.split()[:27]),
    *(case(f"Reduce{name}", ONE.reshape(())) for name in REDUCTIONS.split()),
    *(
        pytest.param(kind, inputs, attributes, id=kind)
        for one in (ONE, ONE.reshape(()))
        for kind, inputs, attributes in [
            *((kind, [one, Fed(one * 2)], {}) for kind in ("Pow", "PRelu", "Less", "Mean", "Clip")),
            ("Mod", [one, Fed(one / 4)], {"fmod": 1}),
            ("QuantizeLinear", [one, Fed(one / 4)], {}),
            ("DequantizeLinear", [one.astype(np.int8), Fed(one)], {}),
            ("Where", [one > 0, Fed(one), one * 2], {}),
            ("Expand", [Fed(one), [2, 1]], {}),
            ("Unsqueeze", [Fed(one), [0]], {}),
            ("Reshape", [Fed(one), [-1, 1]], {}),
            ("Flatten", [Fed(one)], {"axis": 0}),
            ("Squeeze", [Fed(one)], {}),
            ("Gather", [floats(3), Fed(one.astype(np.int64))], {}),
            ("DynamicQuantizeLinear", [Fed(one)], {"outputs": 3}),
        ]
    ),
    case("Tile", ONE.reshape(()), np.zeros(0, np.int64)),
    pytest.param("LayerNormalization", [ONE, Fed(ONE), Fed(ONE)], {}),
    pytest.param("Gemm", [ONE[None], ONE[None], Fed(ONE)], {}),
    pytest.param("MatMul", [ONE, Fed(ONE)], {}),
    pytest.param("Einsum", [Fed(ONE.reshape(())), Fed(ONE.reshape(()))], {"equation": ",->"}),
    pytest.param("Conv", [ONE[None, None], Fed(ONE[None, None]), Fed(ONE)], {}),
]


@pytest.mark.parametrize(("kind", "inputs", "attributes"), SMALLEST)
def test_scalars_and_constants_of_one_element(kind, inputs, attributes):
    test_converter(kind, inputs, attributes)


@pytest.mark.parametrize("zeros", [[0, 0, 0], [0, 1, 0]])
@pytest.mark.parametrize(
    ("kind", "x", "w"),
    [("MatMulInteger", (4, 9), (9, 7)), ("ConvInteger", (1, 2, 4, 4), (7, 2, 1, 1))],
)
def test_too_few_zero_points_are_an_error(kind, x, w, zeros):
    net = Net()
    operands = net.input(integers(np.uint8, *x)), integers(np.int8, *w)
    getattr(net, kind)(*operands, np.uint8(1), np.int8(zeros))
    with pytest.raises(lite_mlu.Error, match="3 zero points for 7 channels"):
        lite_mlu.load(net.model()).run(net.feeds)
