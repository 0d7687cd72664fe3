"""Products in which each row meets its own expert."""

import numpy as np
import pytest

import lite_mlu
from mlu_bridges.converters.experts.assumed import rows_by_expert
from mlu_bridges.graph.text import parse_graph, print_graph
from mlu_bridges.kernel.text import parse_kernel, print_kernel
from mlu_sim.execution import Executable, card
from mlu_sim.reference.clock import PlainClock
from mlu_sim.reference.machine import run_plainly
from mlu_sim.timing import measure
from mlu_sim.verifier import verify
from support.graphs import TINY_CHIP, Net, assert_close, check, contrib, floats, integers, only

HBM = {"dram.kind": "hbm2", "dram.bytes_per_cycle": 1800, "nram_bytes": 100_000}


def gathered(picks, experts=6, depth=40, width=36, rows=1):
    net = Net()
    x, ids = net.input(floats(len(picks), 1, rows, depth)), net.input(picks)
    net.MatMul(x, net.Gather(floats(experts, depth, width), ids))
    return net


def picks_of(tokens, per_token, experts, skew=0.0):
    merits = np.random.default_rng(tokens).gumbel(size=(tokens, experts))
    return np.argsort(skew * np.log(np.arange(1, experts + 1)) - merits)[:, :per_token]


@pytest.mark.parametrize(
    ("tokens", "per_token", "rows", "skew"),
    [(1, 1, 1, 0), (1, 3, 1, 0), (1, 2, 3, 0), (5, 2, 1, 0), (90, 2, 2, 3), (700, 2, 1, 1)],
)
def test_gathered_experts_are_not_copied(tokens, per_token, rows, skew):
    picks = picks_of(tokens, per_token, 6, skew) - 6 * (tokens == 5)
    (timing,) = check(gathered(picks, rows=rows)).report.timings
    assert len(timing.readings) == 1
    assert timing.macs.total() == picks.size * rows * 40 * 36


def test_transposed_experts_in_an_einsum():
    net = Net()
    x, ids = net.input(floats(7, 40)), net.input(picks_of(7, 2, 5))
    net.Einsum(x, net.Gather(floats(5, 36, 40), ids), equation="tk,tenk->ten")
    assert check(net).report.timings[0].readings


@pytest.mark.parametrize("weights", ["model", "int8", "int4"])
@pytest.mark.parametrize("skew", [0, 4])
def test_large_experts_on_hbm_in_panels_and_shared_by_a_cluster(weights, skew):
    picks = picks_of(600, 2, 5, skew)
    picks[:, 1] = np.minimum(picks[:, 1], 3)
    picks[0, 1] = 4  # fewer rows than the cores that share it
    net = gathered(picks, experts=5, depth=512, width=200)
    net.weights["w0"] = np.round(net.weights["w0"]).clip(-7, 7)
    net.weights["w0"][:, ::32] = -8 if weights == "int4" else 127  # so that rounding is exact
    got = only(lite_mlu.load(net.model(), overrides=HBM, weights=weights).run(net.feeds).outputs)
    assert_close(got, net.feeds["x"] @ net.weights["w0"][picks], 1e-4)


def test_a_run_prices_the_routing_that_it_meets():
    spread, narrow = np.arange(32).reshape(16, 2), np.tile([3, 9], (16, 1))
    net = gathered(spread, experts=32, depth=128, width=128)
    model = lite_mlu.load(net.model())
    for picks, met in ((spread, 32), (narrow, 2)):
        report = model.run(net.feeds | {"x1": picks}).report.to_dict()
        assert report["dram_bytes"] // (128 * 128 * 4) == met and not report["notes"]
    shapes = {name: x.shape for name, x in net.feeds.items()}
    uniform = model.estimate(shapes).to_dict()
    skewed = model.with_options(expert_skew=2).estimate(shapes).to_dict()
    assert uniform["dram_bytes"] // (128 * 128 * 4) == round(32 * (1 - (1 - 2 / 32) ** 16))
    assert skewed["dram_bytes"] < uniform["dram_bytes"] / 2
    assert "uniform routing" in uniform["notes"][0] and "skew of 2" in skewed["notes"][0]


def test_the_reference_agrees_and_the_texts_read_back():
    net = gathered(picks_of(9, 2, 3, skew=2), experts=3, depth=32, width=32)
    model = lite_mlu.load(net.model(), overrides=TINY_CHIP)
    (build,) = model.plan({name: x.shape for name, x in net.feeds.items()}).builds
    verified = verify(build.program)
    outputs, readings = Executable(verified).run_noting(net.feeds)
    assert_close(only(outputs), only(run_plainly(build.program, net.feeds)))
    entries = [trace.kernel.table.assumed for trace in readings]
    assert measure(verified, readings=readings).ends == PlainClock(build.program, entries).run()
    assert print_graph(parse_graph(print_graph(build.graph))) == print_graph(build.graph)
    assert all(parse_kernel(print_kernel(own.kernel)) == own.kernel for own in build.launches)


def test_an_expert_that_does_not_exist_is_an_error():
    net = gathered(np.array([[0, 6], [1, 2]]))
    with pytest.raises(lite_mlu.Error, match="out of range"):
        lite_mlu.load(net.model()).run(net.feeds)


@pytest.mark.parametrize("skew", [0, 0.7, 16])
@pytest.mark.parametrize("step", [(1, 8, 256), (3, 4, 4), (16, 8, 128), (9000, 2, 8), (2, 1, 1)])
def test_an_assumed_routing_is_one_that_could_happen(step, skew):
    tokens, per_token, experts = step
    counts = rows_by_expert(*step, skew)
    assert len(counts) == experts and counts.sum() == tokens * per_token
    assert counts.min() >= 0 and counts.max() <= tokens


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.702}
CLAMPED = {**SWIGLU, "activation_beta": 1.0, "swiglu_limit": 2.0, "normalize_routing_weights": 1}


@pytest.mark.parametrize(
    "settings",
    [*({"activation_type": own} for own in ("relu", "gelu", "silu", "identity")), SWIGLU, CLAMPED],
)
def test_moe(settings):
    net, first = Net(), 48 if "swiglu_fusion" in settings else 24
    x, logits = net.input(floats(2, 3, 16)), net.input(floats(6, 5))
    matrices = floats(5, first, 16) / 3, floats(5, first), floats(5, 16, 24), floats(5, 16)
    contrib(net, "MoE", x, logits, *matrices, k=2, **settings)
    check(net)


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros", "has_weights"),
    [(4, 0, 0, 0), (8, 0, 0, 1), (4, 16, 0, 0), (4, 16, 1, 1), (4, 0, 1, 0), (2, 16, 0, 0)],
)
def test_quantized_moe(bits, block, has_zeros, has_weights):
    net = Net()
    x, logits = net.input(floats(6, 64)), net.input(floats(6, 4))
    matrices, zeros = [], []
    for outputs, inputs in ((64, 64), (64, 32)):
        blocks = (inputs // block,) if block else ()
        scales = abs(floats(4, outputs, *blocks)) / (1 << bits)
        matrices += [integers(np.uint8, 4, outputs, inputs * bits // 8), scales, floats(4, outputs)]
        packed = (*scales.shape[:-1], max(scales.shape[-1] * bits // 8, 1))
        zeros.append(integers(np.uint8, *packed) if has_zeros else None)
    weights = net.input(abs(floats(6, 4, seed=1))) if has_weights else None
    settings = {"k": 2, "expert_weight_bits": bits, **({"block_size": block} if block else {})}
    others = None, None, None, *zeros, None, weights
    contrib(net, "QMoE", x, logits, *matrices, *others, **settings, **CLAMPED)
    check(net, tolerance=1e-3)


@pytest.mark.parametrize("weights", ["model", "int8"])
@pytest.mark.parametrize("overrides", [None, TINY_CHIP, HBM, HBM | {"clusters": 1}])
@pytest.mark.parametrize("per_token", [1, 2, 3])
def test_one_token_after_another_meets_its_own_experts(per_token, overrides, weights, monkeypatch):
    net = gathered(np.arange(per_token)[None], experts=7, depth=96, width=200)
    net.weights["w0"] = np.round(net.weights["w0"]).clip(-7, 7)
    net.weights["w0"][:, ::32] = 127  # so that rounding is exact
    model = lite_mlu.load(net.model(), overrides=overrides, weights=weights)
    model.run(net.feeds)
    monkeypatch.setattr(card, "phases_of", None)  # nothing is prepared again
    for seed in range(4):
        picks = np.random.default_rng(seed).integers(0, 7, (1, per_token))
        result = model.run(net.feeds | {"x1": picks})
        assert_close(only(result.outputs), net.feeds["x"] @ net.weights["w0"][picks], 1e-4)
        (reading,) = result.report.timings[0].readings
        assert reading.kernel.table.assumed[2::4][:per_token] == tuple(picks[0])
