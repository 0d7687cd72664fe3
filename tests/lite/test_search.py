"""A search, against the sweep of the same designs."""

import json

import pytest

import lite_mlu
from lite_mlu.sweeping import estimator
from lite_mlu.sweeping.goals import best_case
from mlu_sim.chip import load_chip
from support.commands import lite_mlu_command as command
from support.graphs import MODELS, mlp

MODEL = lite_mlu.load(mlp((256, 512, 128)).model())
SHAPES = {"x": (512, 256)}
SPACE = {
    "clusters": [4, 1, 2, 8],
    "matrix.rows": [16, 32, 64],
    "dram.bytes_per_second": [2e10, 8e10, 3e11],
    "precision": ["float16", "float32"],
}


@pytest.fixture(scope="module")
def everything():
    return lite_mlu.sweep(MODEL, SPACE, SHAPES, jobs=1).rows


def search(**options):
    return lite_mlu.search(MODEL, SPACE, SHAPES, **{"jobs": 1} | options)


@pytest.mark.parametrize(
    ("objective", "limits"),
    [
        ("seconds", {"area_mm2": 70}),
        ("area_mm2", {"seconds": 4e-5}),
        ("energy_joules", {"watts": 35, "area_mm2": 60}),
    ],
)
def test_what_is_ruled_out_could_not_have_won(everything, objective, limits):
    found = search(minimize=objective, limits=limits, trials=72)
    within = (own for own in everything if all(own.figures[k] <= n for k, n in limits.items()))
    assert found.best.figures[objective] == min(own.figures[objective] for own in within)
    assert len(found.rows) + found.ruled_out == 72 and found.ruled_out >= 20


def test_two_objectives_give_the_front(everything):
    found = search(minimize=["seconds", "area_mm2"], trials=72)
    front = sorted(
        (own for own in everything if own.pareto), key=lambda own: own.figures["seconds"]
    )
    assert found.front == front


def test_no_design_beats_its_bound(everything):
    for row in everything:
        precision = row.settings["precision"]
        like = next(own for own in everything if own.settings["precision"] == precision)
        chip = load_chip("mlu370", {k: v for k, v in row.settings.items() if k != "precision"})
        cycles = best_case(chip, like.figures)["cycles"]
        assert cycles == pytest.approx(row.figures["least_cycles"], abs=1)
        assert row.figures["over_least"] == row.figures["cycles"] / row.figures["least_cycles"] >= 1


def test_a_set_of_models_counts_by_its_weights():
    other = lite_mlu.load(mlp((64, 64)).model())
    workloads = [lite_mlu.Workload(MODEL, 1, SHAPES), lite_mlu.Workload(other, 3)]
    (row,) = lite_mlu.search(workloads, {"clusters": [8]}).rows
    seconds = (MODEL.estimate(SHAPES).seconds + 3 * other.estimate().seconds) / 4
    assert row.figures["seconds"] == pytest.approx(seconds)


def test_an_interrupted_search_resumes_and_processes_agree(tmp_path, monkeypatch):
    options = {"trials": 14, "minimize": "energy_joules", "journal": tmp_path / "journal"}
    whole, calls, evaluate = search(**options | {"jobs": 2}), [], estimator.evaluate

    def counted(*args):
        calls.append(args)
        if len(calls) == 12:
            raise KeyboardInterrupt
        return evaluate(*args)

    monkeypatch.setattr(estimator, "evaluate", counted)
    with pytest.raises(KeyboardInterrupt):
        search(**options)
    assert search(**options).rows == whole.rows
    assert len(calls) == 14 + 1 and not options["journal"].exists()


def test_a_design_that_does_not_fit_or_is_refused_never_wins():
    space = {"dram.capacity_bytes": [1000, 1 << 30], "clusters": [0, 1]}
    found = lite_mlu.search(MODEL, space, SHAPES, minimize="watts")
    assert found.best.settings == {"dram.capacity_bytes": 1 << 30, "clusters": 1}
    assert (
        found.standings().count("does not fit") == 1 and sum(bool(r.error) for r in found.rows) == 2
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minimize": "second"}, "Did you mean 'seconds'"),
        ({"minimize": "utilization"}, "cannot minimize"),
        ({"minimize": ["seconds", "watts", "cards"]}, "one objective or two"),
        ({"limits": {"watts": "9 W"}}, "not a positive number"),
        ({"maximize": "tokens_per_second"}, "a decoder's step"),
        ({"trials": 0}, "trials is 0"),
    ],
)
def test_bad_goals_are_refused(options, message):
    with pytest.raises(lite_mlu.Error, match=message):
        search(**options)


def test_the_command_takes_a_decoder_beside_another_model(tmp_path):
    models = MODELS / "llama-8b", MODELS / "digits_int8.onnx", "--weight", 1, "--weight", 9
    space = "--vary", "context=64", "--vary", "clusters=2,8", "--limit", "area_mm2=100"
    outcome = command("search", *models, *space, "--json", tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_text())["best"]["settings"]["clusters"] == 2
    assert "1 of 2 designs were compiled, and 1 ruled out" in outcome.out
    assert "None keeps" in command("search", *models, *space[:-1], "area_mm2=1", status=1).out
