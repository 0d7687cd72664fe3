import numpy as np
import pytest

from mlu_sim.chip import load_chip
from mlu_sim.formats import FORMATS
from mlu_sim.isa.text import assemble
from mlu_sim.reference.clock import PlainClock
from mlu_sim.timing import measure
from mlu_sim.timing.costs import Gemm, granule_bytes, matrix_cycles
from mlu_sim.verifier import verify
from support.programs import DOUBLER


def systolic_array(x, w, rows, cols, dataflow):
    """One pass through an array, register by register. Returns the product and the cycles."""
    left, down, sums = np.zeros((3, rows, cols), int)
    (m, k), n, cycle = x.shape, w.shape[1], 0
    result = np.zeros((m, cols), int)
    stream = (
        np.pad(x, [(0, 0), (0, rows - k)])
        if dataflow == "ws"
        else np.pad(x, [(0, rows - m), (0, 0)]).T
    )
    weights = np.pad(w, [(0, (rows - k) * (dataflow == "ws")), (0, cols - n)])
    if dataflow == "ws":
        for row in weights[::-1]:  # the filter is shifted in from the top
            down, cycle = np.vstack([row, down[:-1]]), cycle + 1

    def skewed(values, time):
        return [
            values[time - i, i] if 0 <= time - i < len(values) else 0
            for i in range(values.shape[1])
        ]

    last_arrived, time = np.zeros((rows, cols), bool), 0
    while not last_arrived[-1, -1]:
        left = np.column_stack([skewed(stream, time), left[:, :-1]])
        last_arrived = np.column_stack(
            [time - np.arange(rows) == len(stream) - 1, last_arrived[:, :-1]]
        )
        if dataflow == "ws":
            sums = np.vstack([np.zeros(cols, int), sums[:-1]]) + left * down
            for col in (col for col in range(cols) if 0 <= time - rows + 1 - col < m):
                result[time - rows + 1 - col, col] = sums[-1, col]
        else:
            down = np.vstack([skewed(weights, time), down[:-1]])
            sums = result = sums + left * down
        time += 1
    return result[:m, :n], cycle + time


@pytest.mark.parametrize(
    ("dataflow", "m", "k"), [("ws", 1, 5), ("ws", 13, 2), ("os", 5, 1), ("os", 3, 17)]
)
def test_a_pass_takes_as_long_as_in_a_real_array(dataflow, m, k):
    x, w = (np.random.default_rng(0).integers(-9, 9, shape) for shape in ((m, k), (k, 3)))
    product, cycles = systolic_array(x, w, 5, 4, dataflow)
    chip = load_chip("systolic", {"matrix.rows": 5, "matrix.cols": 4, "matrix.dataflow": dataflow})
    np.testing.assert_array_equal(product, x @ w)
    assert matrix_cycles(chip, FORMATS["int8"], Gemm(m, 3, k)) == cycles


def test_narrow_groups_use_little_of_the_array():
    chip = load_chip()
    dense, depthwise = Gemm(10_000, 256, 9 * 256), Gemm(10_000, 1, 9, groups=256)
    shares = [
        g.outputs * g.k / matrix_cycles(chip, FORMATS["int8"], g) / 4096 for g in (dense, depthwise)
    ]
    assert shares[0] > 0.99 and shares[1] < 0.02


@pytest.mark.parametrize(
    ("extents", "strides", "expected"),
    [
        ([1000], [1], 4032),
        ([10, 100], [100, 1], 4032),
        ([10, 100], [900, 1], 4480),
        ([1000], [16], 64000),
        ([1000], [2], 8000),
        ([9, 16], [0, 1], 64),
    ],
)
def test_copies_pay_for_whole_granules(extents, strides, expected):
    assert granule_bytes(load_chip(), extents, strides, 4) == expected


def cycles_of(text):
    return measure(verify(assemble(text))).cycles


def test_a_program_counted_by_hand():
    # Twice: a load (1 + 300), a map (8 + 2) and a store (1 + 300). The second core is 1 behind.
    assert cycles_of(DOUBLER) == 2 * (301 + 10 + 301) + 1 == PlainClock(assemble(DOUBLER)).run()[-1]


def test_queues_overlap_until_a_wait():
    two_banks = DOUBLER.replace("nram[0]", "nram[128*i]").replace("credit=1", "credit=2")
    assert cycles_of(two_banks) == 301 + 2 * 10 + 301 + 1


def test_cores_contend_for_dram():
    slow = 'chip "dram.bytes_per_cycle", 0.01\n' + DOUBLER
    assert cycles_of(slow) >= 2 * 512 / 0.01 > 1.9 * cycles_of(slow.replace("cores=2", "cores=1"))
