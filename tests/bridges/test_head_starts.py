"""What a kernel is estimated to load ahead of its barriers, and to leave for the next."""

import pytest

from mlu_bridges.cross_layer.head_starts import head_start
from mlu_bridges.kernel.text import parse_kernel
from mlu_bridges.tiling.search import scheduled
from mlu_bridges.tiling.shortlist import Choice
from mlu_bridges.tiling.tile import Grid, Tiling
from mlu_sim.chip import load_chip

CHIP = load_chip()
PRODUCT = parse_kernel("""
    axis m, 256, "rows"
    axis n, 64, "columns"
    axis k, 512, "sum"
    tensor w, int8, [n, k], [64, 512], [512, 1], constant=true
    tensor x, int8, [m, k], [256, 512], [512, 1], memory="gsram"
    tensor y, int32, [m, n], [256, 64], [64, 1], memory="gsram"
    matmul y, x, w, n, k
""")


def eight_steps(sharers, compute, dram):
    tiling = Tiling({"m": 64, "n": 64, "k": 64}, Grid(4, 1, sharers=sharers))
    alone = max(compute, dram) + 2000
    choice = Choice(tiling, cycles=alone, compute=compute, dram=dram, alone=alone, head=0, tail=0)
    return head_start(scheduled(PRODUCT, tiling), choice, CHIP)


def test_the_barrier_of_the_activations_lets_one_tile_of_weights_pass():
    start = eight_steps(sharers=1, compute=16_000, dram=8000)
    assert start.early == pytest.approx((1000, 1000))
    assert start.late.dram == pytest.approx(7000)


def test_weights_that_a_cluster_shares_fill_four_banks_and_leave_the_load_queue_free():
    assert eight_steps(sharers=4, compute=16_000, dram=8000).early == pytest.approx((4000, 0))


def test_the_load_queue_is_free_during_the_last_two_steps():
    start = eight_steps(sharers=4, compute=16_000, dram=8000)
    assert start.cycles == CHIP.barrier_cycles + 16_000
    assert start.cycles - start.late.queue == pytest.approx(4000 + CHIP.sram.latency)


def test_a_kernel_that_waits_for_dram_leaves_it_little_time():
    start = eight_steps(sharers=1, compute=800, dram=80_000)
    assert start.cycles - start.late.dram < 0.03 * start.cycles
