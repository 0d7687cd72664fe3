"""`fit` finds the values of a card whose times are made by lite-mlu itself."""

import json

import onnx
import pytest

import lite_mlu
from lite_mlu.fitting.measurements import read_measurements
from mlu_sim.chip import load_chip
from support.commands import lite_mlu_command
from support.graphs import mlp

CARD = {"barrier_cycles": 900, "dram.bytes_per_cycle": 40.0, "power.board_watts": 33.0}
WIDTHS = {"deep": (32,) * 9, "wide": (512, 512), "both": (256,) * 4}
CLEAN = "model,batch,ms\na.onnx,4,1.5\nb é.onnx,8,0.25\n"


@pytest.fixture
def times(tmp_path):
    lines = ["model,batch,clusters,ms,watts"]
    for name, widths in WIDTHS.items():
        proto = mlp(widths).model()
        onnx.save(proto, tmp_path / f"{name}.onnx")
        for batch, clusters in ((1, 8), (64, 2)):
            model = lite_mlu.load(proto, overrides=CARD | {"clusters": clusters})
            report = model.estimate({"x": (batch, widths[0])})
            lines.append(f"{name}.onnx,{batch},{clusters},{report.seconds * 1e3},{report.watts}")
    (tmp_path / "times.csv").write_text("\n".join(lines))
    return tmp_path / "times.csv"


def test_the_command_finds_the_card_and_writes_its_file(times, tmp_path):
    files = "-o", tmp_path / "card.toml", "--json", tmp_path / "fit.json"
    outcome = lite_mlu_command("fit", times, "--free", ",".join(CARD), *files)
    chip = load_chip(tmp_path / "card.toml")
    assert {key: chip.settings()[key] for key in CARD} == pytest.approx(CARD, rel=0.03)
    assert (chip.name, chip.clusters) == ("card", 8)
    assert "fitted to 6 runs" in chip.stands_for
    assert json.loads((tmp_path / "fit.json").read_text())["predicted_error"] < 0.03
    assert "deep.onnx" in outcome.out


def test_a_network_that_is_left_out_does_not_steer_its_own_prediction(times):
    header, *rows = (line.split(",") for line in times.read_text().splitlines())
    for row in rows[:2]:
        row[3] = str(3 * float(row[3]))
    times.write_text("\n".join(map(",".join, [header, *rows])))
    for run in lite_mlu.fit(times, list(CARD)).networks["deep.onnx"]:
        assert run.predicted_seconds / run.measured_seconds == pytest.approx(1 / 3, rel=0.05)


def test_a_key_without_effect_is_pointed_out(times):
    with pytest.warns(UserWarning, match=r"No measurement depends on matrix\.rate\.int16"):
        result = lite_mlu.fit(times, ["matrix.rate.int16"])
    assert result.values == {"matrix.rate.int16": 0.5}


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        (["barier_cycles"], {}, "Did you mean 'barrier_cycles'"),
        (["nram_bytes"], {}, "nram_bytes cannot be fitted"),
        (["launch_cycles"], {}, "first guess"),
        (["clock_hz"], {"chip": "mlu270"}, "line 2: The cycles leave out"),
    ],
)
def test_what_cannot_be_fitted_is_refused(times, keys, options, message):
    with pytest.raises(lite_mlu.Error, match=message):
        lite_mlu.fit(times, keys, **options)


def test_the_measurements_are_not_written_over(times):
    before = times.read_text()
    lite_mlu_command("fit", times, "--free", "clock_hz", "-o", times, status=1)
    assert times.read_text() == before


def read(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    return [
        (own.model.name, own.batch, own.seconds) for own in read_measurements(tmp_path / "t.csv")
    ]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", ",,\r\n") + ",,,,\r\n",
        "sep=;\nModel;Batch;MS\na.onnx;4;1,500\n\nb é.onnx;8;0,25",
        'Our card\t\t\n\nms\tmodel\tbatch\n"1,5"\ta.onnx\t4.0\n2,5E-01\t b é.onnx \t8\n',
        '"model", "batch", "ms"\r"a.onnx", "4", "1,5"\r"b é.onnx", "8", "0,25"',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    assert read(tmp_path, text) == [("a.onnx", 4, 1.5e-3), ("b é.onnx", 8, 0.25e-3)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5", '"1,500"', "line 2: In ms = 1,500, the comma may part thousands"),
        ("1.5", "1,5", "line 2 has more cells"),
        ("0.25", "fast", "line 3: ms is 'fast'"),
        ("0.25", "-1", "not positive"),
        ("0.25", "", "line 3: The cell for ms is empty"),
        (",8,", ",2.5,", "not a whole number"),
        (",ms", ",time", "no line with the headings model and ms"),
        ("batch", "ms", "two columns called 'ms'"),
    ],
)
def test_mistakes_are_named(tmp_path, old, new, message):
    with pytest.raises(lite_mlu.Error, match=message):
        read(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize(
    "text",
    [
        "model;batch;ms\na;2.000;1,5",
        "model;batch;ms\na;2.000;1,500",
        'model,batch,ms\na,2.000,"1,5"',
        "model;batch;ms\na;2,000;1.5",
    ],
)
def test_a_mark_that_the_file_does_not_use_for_decimals_is_not_taken_for_one(tmp_path, text):
    with pytest.raises(lite_mlu.Error, match=r"line 2: In batch = 2.000, .* may part thousands"):
        read(tmp_path, text)


@pytest.mark.parametrize("row", ["a;1.000.000;1.234,5", "a;1,000,000;1,234.5"])
def test_thousands_that_leave_no_doubt(tmp_path, row):
    assert read(tmp_path, f"model;batch;ms\n{row}") == [("a", 10**6, 1.2345)]


def test_a_misspelt_column_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="'batsh' .* is not used. Did you mean 'batch'"):
        read(tmp_path, CLEAN.replace("batch", "batsh"))
