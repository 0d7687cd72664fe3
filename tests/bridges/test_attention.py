"""Attention is found however it is written, and its scores are never stored."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import lite_mlu
from mlu_bridges.graph import Attention
from mlu_bridges.select import kernels
from mlu_bridges.select.attention.two_passes import two_passes
from support.graphs import (
    TINY_CHIP,
    Net,
    assert_close,
    check,
    contrib,
    floats,
    only,
    onnxruntime_outputs,
)

LOWEST = np.finfo(np.float32).min
HIDDEN = numpy_helper.from_array(np.float32([-np.inf]))
TOKENS = 37
CAUSAL = np.tri(TOKENS, dtype=bool)


def operands(net, heads=4, shared_heads=4, queries=TOKENS, dtype=np.float32):
    shapes = (2, heads, queries, 4), (2, shared_heads, TOKENS, 4), (2, shared_heads, TOKENS, 3)
    return [net.input(floats(*shape, seed=i).astype(dtype)) for i, shape in enumerate(shapes)]


def scores_of(net, q, k):
    return net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))


def fused(net, *outputs, **options):
    model = lite_mlu.load(net.model(*outputs), overrides=TINY_CHIP, **options)
    (build,) = model.plan({name: x.shape for name, x in net.feeds.items()}).builds
    found = [op for op in build.graph.operators if isinstance(op, Attention)]
    return found[0] if len(build.launches) == len(found) == 1 else None


def in_two_passes(op, placement, _chip, shares=False):
    return [two_passes(op, placement, shares)]


def padding(net):
    """The second item is all padding."""
    return net.input(np.float32([np.arange(TOKENS) > 29, np.ones(TOKENS)])[:, None, None] * LOWEST)


def band(behind, ahead=0):
    return np.tri(TOKENS, k=ahead, dtype=bool) & ~np.tri(TOKENS, k=-behind - 1, dtype=bool)


def counted(net, behind):
    """A window, as exporters compute it from the shapes."""
    places = net.Range(np.int64(0), np.int64(TOKENS), np.int64(1))
    distance = net.Sub(net.Unsqueeze(places, [1]), places)
    return net.And(net.GreaterOrEqual(distance, [0]), net.LessOrEqual(distance, [behind]))


def with_padding(net, seen):
    kept = net.input(np.array([np.arange(TOKENS) % 7 > 0, np.ones(TOKENS, bool)])[:, None, None])
    return net.Where(net.And(seen, kept), 0.0, -np.inf)


OPEN, CAUSAL_BAND = (None, None), (0, None)
MASKS = {
    "none": (lambda net, s: net.Div(s, 2.0), OPEN),
    "added": (lambda net, s: net.Add(s, np.float32(np.where(CAUSAL, 0, -np.inf))), CAUSAL_BAND),
    "selected": (lambda net, s: net.Where(CAUSAL, net.Mul(s, 0.5), LOWEST), CAUSAL_BAND),
    "ahead": (lambda net, s: net.Where(~np.tri(TOKENS, k=5, dtype=bool), -np.inf, s), (5, None)),
    "behind": (lambda net, s: net.Where(band(3, TOKENS), s, -np.inf), (None, 3)),
    "too mild to hide": (lambda net, s: net.Add(s, np.float32(~CAUSAL) * -3), OPEN),
    "reversed": (lambda net, s: net.Where(CAUSAL, np.float32(-1e9), s), OPEN),
    "window": (lambda net, s: net.Where(band(8), s, -np.inf), (0, 8)),
    "both sides": (lambda net, s: net.Add(s, np.float32(~band(4, 6)) * LOWEST), (6, 4)),
    "a gap": (lambda net, s: net.Where(band(2, 2), -np.inf, s), OPEN),
    "counted": (lambda net, s: net.Where(counted(net, 11), s, -np.inf), (0, 11)),
    "cut": (
        lambda net, s: net.Add(
            s, net.Trilu(net.ConstantOfShape([TOKENS] * 2, value=HIDDEN), np.int64(1))
        ),
        CAUSAL_BAND,
    ),
    "window and padding": (lambda net, s: net.Add(s, with_padding(net, counted(net, 5))), (0, 5)),
    "padded": (lambda net, s: net.Add(s, padding(net)), OPEN),
    "causal and padded": (
        lambda net, s: net.Add(net.Where(CAUSAL, s, -np.inf), padding(net)),
        CAUSAL_BAND,
    ),
    "finite and padded": (lambda net, s: net.Add(net.Where(CAUSAL, s, -1e9), padding(net)), OPEN),
    "biased and capped": (lambda net, s: net.Tanh(net.Add(floats(4, TOKENS, TOKENS), s)), OPEN),
}


@pytest.mark.parametrize(("mask", "skipped"), MASKS.values(), ids=MASKS)
def test_written_out_with_a_mask(mask, skipped):
    net = Net()
    q, k, v = operands(net)
    net.MatMul(net.Softmax(mask(net, scores_of(net, q, k))), v)
    check(net)
    attention = fused(net)
    assert (attention.lookahead, attention.lookbehind) == skipped


@pytest.mark.parametrize("mask", [mask for mask, _ in MASKS.values()], ids=MASKS)
@pytest.mark.parametrize("shares", [False, True])
def test_two_passes_with_a_mask(mask, shares, monkeypatch):
    monkeypatch.setattr(kernels, "attention_kernels", partial(in_two_passes, shares=shares))
    net = Net()
    q, k, v = operands(net, shared_heads=1)
    net.MatMul(net.Softmax(mask(net, scores_of(net, net.Mul(q, 40.0), k))), v)
    check(net, tolerance=1e-4)


@pytest.mark.parametrize(("lanes", "passes"), [(32, 2), (1024, 1)])
def test_the_scores_are_computed_twice_where_the_vector_unit_is_the_slower(lanes, passes):
    net = Net(opset=23)
    q, k, v = (net.input(floats(1, 8, 2100, 64, seed=i).astype(np.float16)) for i in range(3))
    net.Attention(q, k, v, is_causal=1)
    model = lite_mlu.load(net.model(), overrides={"vector.bytes_per_cycle": 4 * lanes})
    result = model.run(net.feeds)
    assert_close(only(result.outputs), onnxruntime_outputs(net.model(), net.feeds)[0], 3e-3)
    assert result.report.macs == {"float16": 8 * 2 * 64 * 2100 * 2101 // 2}
    (build,) = model.plan({name: x.shape for name, x in net.feeds.items()}).builds
    assert len(build.launches) == passes


def test_a_long_causal_mask_is_never_dense_and_its_scores_meet_no_limit():
    net = Net(opset=23)
    net.Attention(*(net.input(np.zeros((1, 1, 1, 1), np.float16)) for _ in "qkv"), is_causal=1)
    model = lite_mlu.load(net.model())
    model.estimate(dict.fromkeys(net.feeds, (1, 1, 64, 64)))
    tracemalloc.start()
    report = model.estimate(dict.fromkeys(net.feeds, (1, 4, 100_000, 64)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200e6 and report.macs == {"float16": 4 * 2 * 64 * 100_000 * 100_001 // 2}


def test_scores_that_are_stored_meet_the_limit():
    net = Net()
    q, k, _ = operands(net)
    net.Softmax(scores_of(net, q, k))
    with pytest.raises(lite_mlu.Error, match="too large"):
        lite_mlu.load(net.model()).estimate(dict.fromkeys(net.feeds, (1, 4, 100_000, 64)))


@pytest.mark.parametrize(("tokens", "window"), [(70, 1), (70, 9), (131, 64), (40, 39), (40, 50)])
@pytest.mark.parametrize("without", [[], ["attention"]])
def test_a_prompt_in_a_window(tokens, window, without):
    net = Net()
    q, k, v = (net.input(floats(2, tokens, 8 * n, seed=i)) for i, n in enumerate((4, 2, 2)))
    lengths = np.int32([tokens - 1] * 2), np.int32(tokens)
    heads = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": window, "outputs": 3}
    contrib(net, "GroupQueryAttention", q, k, v, None, None, *lengths, **heads)
    pairs = sum(min(place + 1, window) for place in range(tokens))
    macs = check(net, without=without).report.macs["float32"]
    assert macs == 2 * 4 * 2 * 8 * (tokens * tokens if without else pairs)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(("shared_heads", "queries"), [(4, TOKENS), (2, TOKENS), (1, 5), (2, 1)])
def test_onnxs_operator_reads_shared_heads_where_they_lie(causal, shared_heads, queries):
    net = Net(opset=23)
    net.Attention(*operands(net, 4, shared_heads, queries), is_causal=causal)
    check(net)
    assert fused(net)


def test_heads_that_are_joined_with_the_batch_and_split_again():
    net = Net()
    q, k, v = (net.Reshape(x, [8, TOKENS, -1]) for x in operands(net))
    scores = net.Reshape(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), [2, 4, TOKENS, TOKENS])
    weights = net.Softmax(net.Reshape(net.Add(scores, padding(net)), [8, TOKENS, TOKENS]))
    net.MatMul(weights, v)
    check(net)
    assert fused(net)


def test_half_precision_with_the_softmax_spelled_out_in_float32():
    net = Net()
    q, k, v = operands(net, dtype=np.float16)
    scores = net.Cast(scores_of(net, q, k), to=TensorProto.FLOAT)
    powers = net.Exp(net.Sub(scores, net.ReduceMax(scores, [-1])))
    net.MatMul(net.Cast(net.Div(powers, net.ReduceSum(powers, [-1])), to=TensorProto.FLOAT16), v)
    check(net, tolerance=3e-3)
    assert fused(net)


def test_rows_that_see_nothing_become_zero_where_the_model_says_so():
    net = Net()
    q, k, v = operands(net)
    seen = net.input(np.tri(TOKENS, k=-3, dtype=bool))
    weights = net.Softmax(net.Where(seen, scores_of(net, q, k), -np.inf))
    net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), v)
    check(net)
    assert fused(net)


@pytest.mark.parametrize(
    "change",
    [
        lambda net, w: net.Mul(w, w),
        lambda net, w: net.Add(w, 0.5),
        lambda net, w: net.Mul(w, floats(TOKENS)),
        lambda net, w: net.Max(w, 0.02),
    ],
)
def test_weights_that_are_changed_after_the_softmax_are_left_alone(change):
    net = Net()
    q, k, v = operands(net)
    net.MatMul(change(net, net.Softmax(scores_of(net, q, k))), v)
    check(net)
    assert not fused(net)


def test_weights_that_are_an_output_are_stored():
    net = Net()
    q, k, v = operands(net)
    weights = net.Softmax(scores_of(net, q, k))
    out = net.MatMul(weights, v)
    check(net, out, weights)
    assert fused(net, out) and not fused(net, out, weights) and not fused(net, out, grouping=False)


@pytest.mark.parametrize(("tokens", "share"), [(2048, 0.7), (4096, 0.58)])
def test_a_causal_mask_halves_the_work(tokens, share):
    reports = []
    for causal in (0, 1):
        net = Net(opset=23)
        net.Attention(
            *(net.input(np.zeros((1, 8, tokens, 64), np.float16)) for _ in "qkv"), is_causal=causal
        )
        shapes = {name: x.shape for name, x in net.feeds.items()}
        reports.append(lite_mlu.load(net.model()).estimate(shapes))
    full, half = reports
    assert half.macs == {"float16": 8 * 2 * 64 * tokens * (tokens + 1) // 2}
    assert half.cycles < share * full.cycles


@pytest.mark.parametrize("guard", ["NaN rows", "a mask of rows", "none"])
@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_every_row_that_mixes_it(guard, odd, monkeypatch):
    net = Net()
    q, k, v = operands(net)
    net.feeds[v][:, 1, 3, 2] = odd
    rows = net.input(np.arange(TOKENS)[:, None] % 5 > 0)
    scores = scores_of(net, q, k)
    weights = net.Softmax(net.Where(rows, scores, -np.inf) if guard == "NaN rows" else scores)
    if guard == "NaN rows":
        weights = net.Where(net.IsNaN(weights), 0.0, weights)
    elif guard == "a mask of rows":
        weights = net.Where(rows, weights, 0.0)
    net.MatMul(weights, v)
    assert fused(net)
    check(net)
    monkeypatch.setattr(kernels, "attention_kernels", in_two_passes)
    check(net)


@pytest.mark.parametrize("narrow", ["keys", "values", "both"])
@pytest.mark.parametrize("codes", [np.int8, np.float16])
def test_a_softmax_between_narrow_weights(narrow, codes):
    net = Net()
    stored = (floats(24, 24) * 30).astype(codes)
    w = net.DequantizeLinear(stored, 0.01) if codes == np.int8 else net.Cast(stored / 99, to=1)
    k, v = (w if narrow in (role, "both") else floats(24, 24) for role in ("keys", "values"))
    net.MatMul(net.Softmax(net.MatMul(net.input(floats(4, 24) / 8), k)), v)
    check(net)


@pytest.mark.parametrize(
    ("scale", "zero"),
    [(1 / 255, np.int8(-128)), (1 / 100, np.int8(0)), (1 / 60, np.uint8(9)), (1 / 900, np.int8(5))],
)
@pytest.mark.parametrize("tokens", [37, 700, 1500])
def test_a_quantized_attention_is_one_kernel_with_the_models_own_rounding(scale, zero, tokens):
    net = Net()

    def coded(x, scale, zero):
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero), scale, zero)

    shapes = (3, tokens, 16), (3, 16, tokens), (3, tokens, 8)
    q, k, v = (
        coded(net.input(floats(*shape, seed=i)), 0.03, np.int8(i)) for i, shape in enumerate(shapes)
    )
    net.MatMul(coded(net.Softmax(net.MatMul(q, k)), scale, zero), v)
    model = lite_mlu.load(net.model())
    (build,) = model.plan({name: x.shape for name, x in net.feeds.items()}).builds
    assert sum(isinstance(op, Attention) for op in build.graph.operators) == 1
    result = model.run(net.feeds)
    assert result.report.macs == {"int8": 3 * tokens**2 * 24}
    errors = abs(only(result.outputs) - onnxruntime_outputs(net.model(), net.feeds)[0])
    # A weight that lies on a tie may round the other way.
    assert (errors > 1e-5).mean() < 0.01
    assert errors.max() < 4 * scale
