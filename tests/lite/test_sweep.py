import contextlib
import csv
import logging
import os
import signal

import distributed
import pytest

import lite_mlu
from lite_mlu.sweeping import estimator, runner, workers
from lite_mlu.sweeping.points import Row, with_pareto_front
from support.commands import lite_mlu_command as command
from support.graphs import MODELS, mlp

MODEL = lite_mlu.load(mlp((256, 512, 128)).model())
GRID = {"clusters": [0, 1, 4], "batch": [1, 300], "precision": ["model", "int8"]}


@pytest.fixture(scope="module")
def rows():
    return lite_mlu.sweep(MODEL, GRID, jobs=1).rows


@contextlib.contextmanager
def after_points(count, action):
    """Do something when the sweep reports that many finished points."""
    logger, handler = logging.getLogger(runner.__name__), logging.Handler()
    handler.emit = lambda record: action() if record.args[0] == count else None
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def test_each_point_is_an_estimate_or_a_reason(rows):
    assert len(rows) == 12 and all("clusters = 0" in row.error for row in rows[:4])
    alone = MODEL.with_options(chip=MODEL.options.chip.model_copy(update={"clusters": 4})).estimate(
        {"x": (300, 256)}
    )
    assert rows[10].settings == {"clusters": 4, "batch": 300, "precision": "model"}
    assert rows[11].figures["cycles"] < rows[10].figures["cycles"] == alone.cycles


def test_processes_give_the_same_rows(rows):
    assert lite_mlu.sweep(MODEL, GRID, jobs=2).rows == rows


def test_the_pareto_front():
    def row(seconds, area, host=0):
        return Row(
            {},
            {
                "seconds_per_item": seconds,
                "area_mm2": area,
                "fits": None,
                "host_macs_per_item": host,
            },
        )

    points = [
        row(9, 1),
        row(5, 2),
        row(5, 3),
        row(6, 2),
        row(1, 1, host=7),
        Row({}, error="no"),
        row(2, 4),
    ]
    assert [point.pareto for point in with_pareto_front(points)] == [1, 1, 0, 0, 0, 0, 1]


def test_an_interrupted_sweep_keeps_its_points_and_resumes(rows, tmp_path, monkeypatch):
    files = {"journal": tmp_path / "journal", "csv_file": tmp_path / "points.csv", "jobs": 1}
    with (
        pytest.raises(KeyboardInterrupt),
        after_points(7, lambda: signal.raise_signal(signal.SIGINT)),
    ):
        lite_mlu.sweep(MODEL, GRID, **files)
    assert len(files["csv_file"].read_text().splitlines()) == 1 + 7
    with files["journal"].open("a") as journal:
        journal.write('\n["half a li')
    evaluated, evaluate = [], estimator.evaluate
    monkeypatch.setattr(
        estimator, "evaluate", lambda *args: evaluated.append(args) or evaluate(*args)
    )
    assert lite_mlu.sweep(MODEL, GRID, **files).rows == rows
    assert len(evaluated) == 5 and not files["journal"].exists()


def test_an_integer_model_needs_no_calibration_to_be_swept():
    model = lite_mlu.load(MODELS / "digits_float.onnx", precision="int8")
    (row,) = lite_mlu.sweep(model, {"batch": [8]}).rows
    assert row.figures["cycles"] == model.estimate({"image": (8, 64)}).cycles


def test_another_models_journal_is_not_resumed(tmp_path):
    with (
        pytest.raises(KeyboardInterrupt),
        after_points(1, lambda: signal.raise_signal(signal.SIGINT)),
    ):
        lite_mlu.sweep(MODEL, {"batch": [1, 2]}, journal=tmp_path / "journal")
    other = lite_mlu.load(mlp().model())
    row, _ = lite_mlu.sweep(other, {"batch": [1, 2]}, journal=tmp_path / "journal").rows
    assert row.figures["cycles"] == other.estimate().cycles


def test_a_cluster_survives_a_killed_worker(rows):
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**settings) as cluster:
        victim = cluster.workers[0].pid
        with after_points(2, lambda: os.kill(victim, signal.SIGKILL)):
            assert lite_mlu.sweep(MODEL, GRID, scheduler=cluster.scheduler_address).rows == rows
        assert cluster.workers[0].pid != victim


def test_the_command_and_text_that_looks_like_a_formula(tmp_path):
    vary = ["--vary", "name==1+1,@a", "--vary", "dram.bytes_per_cycle=-1, 64"]
    shown = command("sweep", MODELS / "digits_int8.onnx", *vary, "--csv", tmp_path / "s.csv")
    with (tmp_path / "s.csv").open(newline="", encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert [row["name"] for row in table] == ["'=1+1", "'=1+1", "'@a", "'@a"]
    assert [row["pareto"] for row in table] == ["False", "True"] * 2 and table[0][
        "dram.bytes_per_cycle"
    ] == "-1"
    assert f"{int(table[1]['cycles']):,}" in shown.out
    assert (
        "Did you mean 'clusters'"
        in command("sweep", MODELS / "digits_int8.onnx", "--vary", "clustres=1", status=1).err
    )


def test_a_cluster_without_workers_is_given_up(monkeypatch):
    monkeypatch.setattr(workers, "SECONDS_WITHOUT_WORKERS", 0.2)
    with (
        distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster,
        pytest.raises(lite_mlu.Error, match="has had no worker"),
    ):
        lite_mlu.sweep(MODEL, GRID, scheduler=cluster.scheduler_address)
