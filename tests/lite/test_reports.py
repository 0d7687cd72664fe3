import itertools
import json
import os
import re
import subprocess
import sys
from collections import defaultdict

import onnx
import pytest

import lite_mlu
from lite_mlu.pages.charts import roofline
from lite_mlu.pages.timeline import engine_load, stretches
from lite_mlu.reports.advice import try_changes, verdict
from support.commands import lite_mlu_command as command
from support.graphs import Net, floats, mlp

SCRIPT = "<script>alert(1)</script>"


@pytest.fixture
def model(tmp_path):
    net = Net()
    x = net.MatMul(net.input(floats(40, 300), SCRIPT, ["n", 300]), floats(300, 200), name=SCRIPT)
    x = net.MatMul(x, floats(200, 900), name="=1+1")
    net.MatMul(net.EyeLike(x, name="</td>&amp;"), floats(900, 7), name="last")
    onnx.save(net.model(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_pages_for_a_model_that_is_all_on_the_host(model, tmp_path):
    for words in (["run"], ["compare"], ["sweep", "--vary", "clusters=0,1"]):
        command(*words, model, "--min-subgraph-size", 99, "--html", tmp_path / "page.html")
        assert "m.onnx on mlu370" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("batch", "sentence"),
    [
        (1, "DRAM bandwidth; doubling dram.bytes_per_cycle"),
        (4000, "the matrix units; doubling (clusters|matrix)"),
    ],
)
def test_the_advice_comes_from_estimating_again(batch, sentence):
    model, shapes = lite_mlu.load(mlp((2048, 2048)).model()), {"x": (batch, 2048)}
    report = model.estimate(shapes)
    changes = try_changes(report, lambda chip: model.with_options(chip=chip).estimate(shapes))
    assert re.search(sentence, verdict(report, changes)) and 0.25 < changes[0].saving <= 0.51


def test_the_page_of_a_deep_model_is_the_same_from_several_processes(tmp_path):
    onnx.save(mlp((64,) * 40).model(), tmp_path / "deep.onnx")

    def page(threads):
        words = [sys.executable, "-m", "lite_mlu", "run", "deep.onnx", "--html", "page.html"]
        environment = os.environ | {"LITE_MLU_THREADS": threads}
        subprocess.run(words, cwd=tmp_path, env=environment, check=True, capture_output=True)
        return (tmp_path / "page.html").read_text()

    alone = page("1")
    assert "would help most" in alone and page("3") == alone


def test_the_trace_has_a_track_for_each_core_and_engine(model, tmp_path):
    command(
        "compile",
        model,
        "--shape",
        f"{SCRIPT}=500,300",
        "--trace",
        tmp_path / "t.json",
        "--json",
        tmp_path / "r.json",
    )
    events, report = (
        json.loads((tmp_path / "t.json").read_text())["traceEvents"],
        json.loads((tmp_path / "r.json").read_text()),
    )
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert tracks.keys() == names.keys() and list(names.values()).count("matrix") == 32
    for spans in map(sorted, tracks.values()):
        assert all(a[1] <= b[0] + 1e-9 for a, b in itertools.pairwise(spans))
    end = max(span[1] for spans in tracks.values() for span in spans) * 1000
    assert end + report["chip"]["dram"]["latency"] == pytest.approx(report["cycles"])


def test_the_timeline_adds_up_to_the_matrix_units_time():
    report = lite_mlu.load(mlp((256, 256, 256)).model(), "systolic").estimate({"x": (64, 256)})
    busy = engine_load(report)["matrix"].mean() * report.cycles
    assert busy == pytest.approx(sum(layer.matrix_cycles for layer in report.layers))


def test_energy_is_counts_times_the_chips_coefficients():
    free = {f"energy.{key}": 0 for key in ("vector_step", "sram_byte", "local_byte")}
    prices = free | {"energy.mac.float32": 2, "energy.dram_byte": 30}
    prices |= {"power.watts_per_mm2": 0, "power.board_watts": 0}
    report = lite_mlu.load(mlp().model(), overrides=prices).estimate({"x": (4, 16)}).to_dict()
    assert report["macs"] == {"float32": 4 * (16 * 24 + 24 * 8)}
    assert report["energy_joules"] * 1e12 == pytest.approx(
        2 * report["macs"]["float32"] + 30 * report["dram_bytes"]
    )


def test_a_report_reproduces_itself():
    net = mlp()
    first = (
        lite_mlu.load(net.model(), "mlu220", {"clusters": 3}, "int8", [net.feeds])
        .run(net.feeds)
        .report
    )
    data = json.loads(json.dumps(first.to_dict()))
    chip = {key: value for key, value in data["chip"].items() if not key.endswith("per_cycle")}
    again = lite_mlu.load(net.model()).with_options(chip=chip, **data["options"])
    assert again.estimate(data["shapes"]).to_dict() == data
    assert data["cycles"] == sum(layer["cycles"] for layer in data["layers"])


def test_a_layer_says_what_it_works_on_and_when():
    report = lite_mlu.load(mlp((300, 200, 100)).model()).estimate({"x": (40, 300)})
    first, second = report.to_dict()["layers"]
    assert first["shapes"] == {"input": [[40, 300]], "weights": [[200, 300]], "output": [[40, 200]]}
    assert (first["start"], first["end"]) == (0, first["cycles"])
    assert (second["start"], second["end"]) == (first["end"], report.cycles)
    assert {own["role"]: own["memory"] for own in second["operands"]}["input"] == "gsram"
    assert first["resident_bytes"] >= 40 * 200 * 4
    assert [axis["size"] for axis in first["tiles"]] == [40, 200, 300]
    assert 0 < first["least_cycles"] < first["cycles"]


def test_layers_of_a_group_take_turns():
    report = lite_mlu.load(mlp((64, 2048, 64)).model()).estimate({"x": (20_000, 64)})
    first, second = report.layers
    assert first.group == second.group == first.name
    assert first.start < second.start < first.end < second.end
    assert stretches(report, report.layers, [[0], [1]]).rows.tolist() == [0, 1] * first.kernel_runs


def test_no_dot_lies_above_the_roof_or_under_another():
    report = lite_mlu.load(mlp((512,) * 30).model()).estimate({"x": (8, 512)})
    marks = roofline(report, report.layers).marks
    assert sorted(row for mark in marks for row in mark.layers) == list(range(29))
    assert len({(mark.x, mark.y) for mark in marks}) == len(marks) < 29
    assert all(mark.y <= mark.x * report.chip.dram.bytes_per_cycle * 1.000001 for mark in marks)
