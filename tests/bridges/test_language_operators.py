"""onnxruntime's operators for language models, against its own kernels."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import lite_mlu
from support.graphs import (
    Net,
    assert_close,
    check,
    contrib,
    floats,
    integers,
    only,
    onnxruntime_outputs,
)

ANGLES = floats(32, 8)
TABLES = np.cos(ANGLES), np.sin(ANGLES)


@pytest.mark.parametrize(
    ("count", "room", "pasts"),
    [(5, 0, [0, 0]), (1, 6, [6, 6]), (1, 9, [3, 7]), (3, 4, [4])],
    ids=["prompt", "step", "ragged in a longer cache", "several more"],
)
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"local_window_size": 3, "softcap": 2.0},
    ],
)
def test_group_query_attention(count, room, pasts, attributes):
    net = Net()
    batch = len(pasts)
    q, k, v = (
        net.input(floats(batch, count, heads * 16, seed=i)) for i, heads in enumerate((4, 2, 2))
    )
    cache = [net.input(floats(batch, 2, room, 16, seed=seed)) for seed in (3, 4)]
    lengths = net.input(np.int32(pasts) + count - 1), np.int32(max(pasts) + count)
    tables = TABLES if attributes.get("do_rotary") else ()
    heads = {"num_heads": 4, "kv_num_heads": 2}
    contrib(
        net,
        "GroupQueryAttention",
        q,
        k,
        v,
        *cache,
        *lengths,
        *tables,
        outputs=3,
        **heads,
        **attributes,
    )
    check(net)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("past", [0, 3])
def test_multi_head_attention(past, unidirectional):
    net = Net()
    q, k, v = (net.input(floats(2, 5, 12, seed=seed)) for seed in range(3))
    mask = net.input(np.int32([np.arange(past + 5) < 4, np.ones(past + 5)]))
    cache = [net.input(floats(2, 3, past, 4, seed=seed)) for seed in (3, 4)] if past else []
    others = floats(36), mask, floats(1, 3, 5, past + 5)
    settings = {"num_heads": 3, "unidirectional": unidirectional, "outputs": 3 if past else 1}
    contrib(net, "MultiHeadAttention", q, k, v, *others, *cache, **settings)
    check(net)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 3, 32), [[4, 0, 9], [1, 2, 31]], {}),
        ((2, 4, 3, 16), [7], {}),
        ((1, 3, 48), [2], {"num_heads": 2, "rotary_embedding_dim": 16}),
        ((2, 3, 32), [[4, 0, 9], [1, 2, 31]], {"num_heads": 2, "rotary_embedding_dim": 8}),
        ((1, 2, 3, 16), [5], {"num_heads": 2, "rotary_embedding_dim": 12, "scale": 2.0}),
    ],
)
def test_rotary_embedding(shape, positions, attributes, interleaved):
    net = Net()
    x, at = net.input(floats(*shape)), net.input(np.array(positions))
    contrib(net, "RotaryEmbedding", x, at, *TABLES, interleaved=interleaved, **attributes)
    check(net)


def test_skip_simplified_layer_normalization():
    net = Net()
    x, skip = (net.input(floats(2, 3, 8, seed=seed)) for seed in range(2))
    out = contrib(net, "SkipSimplifiedLayerNormalization", x, skip, floats(8), floats(8), outputs=4)
    net.nodes[-1].output[1] = net.nodes[-1].output[2] = ""
    check(net, out[0], out[3])


@pytest.mark.parametrize(
    ("mode", "starts"), [("linear", [0, 4]), ("circular", [5, 13]), ("linear", None)]
)
def test_tensor_scatter(mode, starts):
    net = Net(opset=24)
    cache, new = net.input(floats(2, 3, 6, 4)), net.input(floats(2, 3, 2, 4))
    net.TensorScatter(cache, new, starts and net.input(np.array(starts)), mode=mode)
    check(net)


@pytest.mark.parametrize(
    ("mask", "past", "attributes"),
    [
        (np.int32([5, 2]), 0, {}),
        (np.int32([[1, 1, 1, 0, 1]] * 2), 0, {"qkv_hidden_sizes": [6, 6, 12], "scale": 0.2}),
        (np.int32(floats(2, 5, 5) > -1), 0, {}),
        (None, 3, {"unidirectional": 1, "outputs": 2}),
    ],
)
def test_attention_with_its_projections(mask, past, attributes):
    net = Net()
    operands = [net.input(floats(2, 5, 8)), floats(8, 24) / 3, floats(24), mask]
    operands += [net.input(floats(2, 2, 2, past, 4))] if past else []
    contrib(net, "Attention", *operands, num_heads=2, **attributes)
    check(net)


@pytest.mark.parametrize(
    ("count", "new_keys", "lasts", "places"),
    [
        (5, 5, [4, 4], [[3, 1, 2, 3, 4], [1, 1, 0, 1, 2]]),
        (5, 5, [4, 2], None),
        (1, 1, [5, 3], [[9], [2]]),
        (1, 0, [5, 3], None),
        (3, 0, [5], None),
        (6, 0, [5, 3], None),
    ],
)
def test_group_query_attention_with_given_places_or_no_keys(count, new_keys, lasts, places):
    net = Net()
    batch, total = len(lasts), max(lasts) + 1
    q = net.input(floats(batch, count, 32))
    k, v = (net.input(floats(batch, new_keys, 16, seed=seed)) for seed in (1, 2))
    cache = [net.input(floats(batch, 1, total - new_keys, 16, seed=seed)) for seed in (3, 4)]
    others = net.input(np.int32(lasts)), np.int32(total), *TABLES
    given = [net.input(np.array(places))] if places else []
    settings = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "outputs": 3}
    contrib(net, "GroupQueryAttention", q, k, v, *cache, *others, *given, **settings)
    check(net)


@pytest.mark.parametrize(
    ("shape", "dtype", "attributes"),
    [
        ((5, 48), ml_dtypes.int4, {"quantize_axis": 0}),
        ((40, 6), ml_dtypes.uint4, {"quantize_axis": 0, "gather_axis": 1}),
        ((5, 3, 40), ml_dtypes.int4, {"quantize_axis": 2}),
        ((5, 40, 4), ml_dtypes.uint4, {"quantize_axis": 1, "gather_axis": -1}),
        ((5, 3, 24), np.uint8, {"quantize_axis": 2, "bits": 4}),
        ((5, 32), np.uint8, {"quantize_axis": 1, "bits": 8}),
    ],
)
@pytest.mark.parametrize("on_host", [False, True])
def test_gather_block_quantized(shape, dtype, attributes, on_host):
    net = Net()
    by_block = list(shape)
    length = shape[attributes["quantize_axis"]] * 8 // attributes.get("bits", 8)
    by_block[attributes["quantize_axis"]] = -(-length // 16)
    table = integers(np.uint8, *shape).astype(dtype)
    zeros = [] if dtype == np.uint8 else [integers(np.uint8, *by_block).astype(dtype)]
    rows = net.input(np.array([[0, 3], [-1, 1]]))
    kind = "GatherBlockQuantized"
    contrib(net, kind, table, rows, floats(*by_block), *zeros, block_size=16, **attributes)
    check(net, **{"min_subgraph_size": 2, "host": [kind]} if on_host else {})


def test_the_host_tells_onnxruntime_the_shapes_that_it_checks():
    net = Net()
    weights = integers(np.uint8, 6, 2, 8), floats(6, 2), None, None, floats(6)
    sizes = {"K": 32, "N": 6, "bits": 4, "block_size": 16}
    product = contrib(net, "MatMulNBits", net.input(floats(1, 3, 32)), *weights, **sizes)
    heads = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear", "outputs": 2}
    contrib(net, "LinearAttention", product, product, product, **heads)
    check(net, host=["MatMulNBits", "LinearAttention"], min_subgraph_size=2)


@pytest.mark.parametrize("mask", [[3, 5], [[[1, 0, 1, 1, 0]] * 2 + [[0, 1, 1, 0, 1]]] * 2])
def test_multi_head_attention_with_lengths_or_a_mask_for_each_query(mask):
    net = Net()
    q, k, v = (net.input(floats(2, n, 12, seed=seed)) for seed, n in enumerate((3, 5, 5)))
    contrib(net, "MultiHeadAttention", q, k, v, None, net.input(np.int32(mask)), num_heads=3)
    check(net)


def test_multi_head_attention_with_a_bias_and_keys_in_heads():
    net = Net()
    k, v = (net.input(floats(2, 3, 5, 4, seed=seed)) for seed in (1, 2))
    contrib(net, "MultiHeadAttention", net.input(floats(2, 3, 12)), k, v, floats(36), num_heads=3)
    check(net)


@pytest.mark.parametrize("apart", [0, 1])
def test_packed_multi_head_attention(apart):
    """onnxruntime takes these forms only on a GPU."""
    arrays, plain, packed = [floats(2, 5, 12, seed=seed) for seed in range(3)], Net(), Net()
    lengths = np.int32([3, 5])
    given = *map(plain.input, arrays), floats(36), plain.input(lengths)
    contrib(plain, "MultiHeadAttention", *given, num_heads=3)
    together = np.stack([x.reshape(2, 5, 3, 4) for x in arrays[apart:]], 3)
    given = [*map(packed.input, [*arrays[:apart], together]), None, None][:3]
    mask = packed.input(np.int32([*lengths, 0, 5, 10, 0, 5, 10]))
    contrib(packed, "MultiHeadAttention", *given, floats(36), mask, num_heads=3)
    result = lite_mlu.load(packed.model()).run(packed.feeds)
    assert not result.report.host_ops
    assert_close(only(result.outputs), *onnxruntime_outputs(plain.model(), plain.feeds))


@pytest.mark.parametrize(("past", "new"), [(0, 5), (4, 1)])
@pytest.mark.parametrize("extra", ["bias", "sinks", "smooth"])
def test_group_query_attention_with_a_bias_or_sinks(past, new, extra):
    net = Net()
    q, k, v = (net.input(floats(2, new, n, seed=seed)) for seed, n in enumerate((32, 16, 16)))
    cache = [net.input(floats(2, 2, past, 8, seed=seed)) if past else None for seed in (3, 4)]
    lengths = net.input(np.full(2, past + new - 1, np.int32)), np.int32(past + new)
    bias = net.input(floats(1, 4, new, past + new)) if extra == "bias" else None
    others = None, None, None, bias, floats(4) if extra == "sinks" else None
    settings = {"num_heads": 4, "kv_num_heads": 2, "smooth_softmax": int(extra == "smooth")}
    contrib(
        net,
        "GroupQueryAttention",
        q,
        k,
        v,
        *cache,
        *lengths,
        *others,
        softcap=2.0,
        outputs=3,
        **settings,
    )
    check(net)
    check(net, without="attention")


@pytest.mark.parametrize("tokens", [1, 5, 150])
@pytest.mark.parametrize(
    ("rule", "q_heads", "v_heads", "decays", "outputs"),
    [
        ("gated_delta", 2, 4, 4, 2),
        ("gated_delta", 4, 0, 2 * 6, 2),
        ("gated", 4, 0, 2, 2),
        ("delta", 2, 0, 0, 3),
        ("linear", 2, 0, 0, 2),
    ],
)
def test_linear_attention(tokens, rule, q_heads, v_heads, decays, outputs):
    net, heads = Net(29), v_heads or 2
    keys = floats(2, tokens, 2, 6, seed=1)
    keys[1] = keys[1, :1]  # a token that repeats is the hardest to invert for
    keys = (keys / np.linalg.norm(keys, axis=-1, keepdims=True)).reshape(2, tokens, -1)
    arrays = (
        floats(2, tokens, q_heads * 6),
        keys,
        floats(2, tokens, heads * 5),
        floats(2, heads, 6, 5),
    )
    given = list(map(net.input, arrays))
    given.append(net.input(-abs(floats(2, tokens, decays)) / 9) if decays else None)
    given.append(net.input(np.full((2, tokens, 1), 0.95, np.float32)) if "delta" in rule else None)
    settings = {"q_num_heads": q_heads, "kv_num_heads": 2, "v_num_heads": v_heads}
    net.LinearAttention(*given, update_rule=rule, outputs=outputs, **settings)
    expected = ReferenceEvaluator(net.model()).run(None, net.feeds)
    result = lite_mlu.load(net.model()).run(net.feeds)
    assert not result.report.host_ops
    for got, want in zip(result.outputs.values(), expected, strict=True):
        assert_close(got, want)
