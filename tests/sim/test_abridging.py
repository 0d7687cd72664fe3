"""A long kernel is timed on some of its iterations, and comes out nearly as the whole does."""

import numpy as np
import pytest

import lite_mlu
from mlu_sim.abridging import Budget, sample
from mlu_sim.timing import measure
from mlu_sim.verifier import verify
from support.graphs import Net

SMALL = {"clusters": 2, "cores_per_cluster": 2, "nram_bytes": 16384, "wram_bytes": 8192}
SMALL |= {"matrix.rows": 16, "matrix.cols": 16}


@pytest.mark.parametrize(("count", "most"), [(40, 16), (41, 16), (1000, 4), (12345, 21)])
def test_the_kept_iterations_stand_for_all_and_change_banks_in_turn(count, most):
    kept = sample(count, most)
    assert (np.diff(kept.values) % 2 == 1).all() and kept.values[[0, -1]].tolist() == [0, count - 1]
    counts = np.arange(1, count + 1)
    np.testing.assert_array_equal(kept.weights(counts, 1).sum(0), counts)


def program_for(seed, most):
    random = np.random.default_rng(seed)
    rows, columns, depth = (int(size) for size in random.integers(most // 2, most, 3))
    net = Net(opset=23)
    if seed % 2:
        shapes = [(1, 2, rows, 16)] * 3
        net.Attention(
            *(net.input(np.zeros(s, np.float16)) for s in shapes), is_causal=seed % 4 // 2
        )
    else:
        shapes = [(rows, depth), (depth, columns)]
        net.MatMul(*(net.input(np.zeros(shape, np.float16)) for shape in shapes))
    chip = SMALL | {"dram.bytes_per_cycle": int(random.choice([8, 64, 512]))}
    model = lite_mlu.load(net.model(), overrides=chip, without=["staging"])
    (build,) = model.plan(dict(zip(net.feeds, shapes, strict=True))).builds
    return build.program


@pytest.mark.parametrize("seed", range(12))
def test_cycles_bytes_and_macs(seed):
    program = program_for(seed, most=3000)
    whole = measure(verify(program, budget=None))
    short = measure(verify(program, Budget(0, whole.verified.issued // 4)))
    assert short.verified.issued <= whole.verified.issued / 2
    assert short.cycles == pytest.approx(whole.cycles, rel=0.03)
    assert short.macs.total() == pytest.approx(whole.macs.total(), rel=0.01)
    moved = [sum(kernel.usage.dram_bytes for kernel in own.kernels) for own in (short, whole)]
    assert moved[0] == pytest.approx(moved[1], rel=0.02)


def test_a_report_has_the_exact_macs_of_a_product_past_the_limit_of_a_run():
    net = Net()
    net.MatMul(*(net.input(np.zeros((1, 1), np.float16)) for _ in "ab"))
    shapes = dict(zip(net.feeds, [(30011, 20021), (20021, 10007)], strict=True))
    report = lite_mlu.load(net.model(), overrides=SMALL).estimate(shapes)
    assert report.macs == {"float16": 30011 * 20021 * 10007}
    assert report.least_cycles <= report.cycles
