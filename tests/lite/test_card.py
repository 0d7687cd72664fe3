"""What a card adds to its chip: the link, the launch, area and power."""

import json

import numpy as np
import pytest

import lite_mlu
from mlu_sim.chip import PRESETS, load_chip
from support.commands import lite_mlu_command
from support.graphs import MODELS, Net, floats, mlp

LINK = {"link.bytes_per_second": 1e6, "link.send_seconds": 0.1, "link.receive_seconds": 0.01}


def report_of(net, overrides, **options):
    return lite_mlu.load(net.model(), overrides=overrides, **options).run(net.feeds).report


def split_in_two(tmp_path):
    net = Net()
    net.Neg(net.Tanh(net.Add(net.input(floats(250)), net.input(floats(250)))))
    (tmp_path / "host.txt").write_text("Tanh")
    return net, {"partition_config": tmp_path / "host.txt"}


def test_each_tensor_pays_for_each_crossing(tmp_path):
    net, split = split_in_two(tmp_path)
    whole, parted = report_of(net, LINK), report_of(net, LINK, **split)
    assert (whole.to_card_seconds, whole.from_card_seconds) == pytest.approx((0.202, 0.011))
    assert (parted.to_card_seconds, parted.from_card_seconds) == pytest.approx((0.303, 0.022))
    assert parted.seconds == parted.cycles / 1e9


def test_each_subgraph_pays_for_its_launch(tmp_path):
    net, split = split_in_two(tmp_path)
    free, paid = (report_of(net, {"launch_cycles": n}, **split) for n in (0, 5000))
    assert paid.cycles == free.cycles + 10_000 == sum(layer.cycles for layer in paid.layers)


def test_area_counts_macs_lanes_memory_and_bandwidth():
    coefficients = {"mac": 1e-3, "vector_lane": 0.5, "mebibyte": 2, "gigabyte_per_second": 10}
    chip = load_chip("mlu220", {"area": coefficients, "power.watts_per_mm2": 0.1})
    assert chip.area_mm2 == pytest.approx(8.192 + 64 + 12 + 256)
    assert chip.static_watts == pytest.approx(34.0192 + 2)


def test_a_card_draws_power_at_rest():
    off, on = (report_of(mlp(), {"power": {"watts_per_mm2": 0, "board_watts": w}}) for w in (0, 7))
    assert on.watts == pytest.approx(off.watts + 7)
    assert sum(layer.energy_joules for layer in on.layers) == pytest.approx(on.energy_joules)


def test_a_limit_on_power_slows_the_clock_and_not_the_cycles():
    card = {"power.watts_per_mm2": 0, "power.board_watts": 10}
    free = report_of(mlp(), card)
    halved = 10 + (free.watts - 10) / 2
    loose, tight = (report_of(mlp(), card | {"power.limit_watts": w}) for w in (1000, halved))
    assert loose.seconds == free.seconds
    assert (tight.cycles, tight.watts) == (free.cycles, pytest.approx(halved))
    assert tight.seconds == pytest.approx(2 * free.seconds)


def test_a_cache_that_stays_on_the_card_does_not_cross():
    model = lite_mlu.load(MODELS.parent / "tests" / "data" / "decoders" / "llama", overrides=LINK)
    step = lite_mlu.estimate_generation(model, prompt_tokens=4, new_tokens=2).step
    assert np.floor(step.from_card_seconds / 0.01) == 1  # the logits


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_says_what_its_times_stand_for(name, tmp_path):
    line = load_chip(name).stands_for
    files = "--json", tmp_path / "r.json"
    assert line in lite_mlu_command("chips").out
    assert (
        line in lite_mlu_command("compile", MODELS / "digits_int8.onnx", "--chip", name, *files).out
    )
    assert json.loads((tmp_path / "r.json").read_text())["chip"]["stands_for"] == line
    assert ("real card under its vendor's" in line) == (name in ("mlu370-s4", "a100", "h100"))
