"""`fit` finds the values of a card whose times are made by lite-mlu itself."""

import json

import onnx
import pytest

import lite_mlu
from lite_mlu.fitting.measurements import read_measurements
from lite_mlu.fitting.trials import Bench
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
        (own.work.model.name, own.work.batch, own.seconds)
        for own in read_measurements(tmp_path / "t.csv")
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


OPERATORS = {
    "products": "dtype,m,n,k\nbfloat16,1,4096,4096\nint4_weights,64,512,1024\nint8,300,256,256",
    "attention": "heads,kv_heads,head_dim,batch,tokens,new_tokens\n"
    "8,2,64,4,4096,1\n4,4,64,1,256,256",
    "experts": "hidden,expert_width,experts,top_k,tp,ep,tokens\n256,512,8,2,2,1,4",
    "collectives": "op,cards,bytes\nall_reduce,8,4096\nall_gather,2,1e8\nall_to_all,4,1e6",
}


def timed_on(card, text, path, heading, unit):
    """The rows with the times that lite-mlu itself gives on a card."""
    headings, *rows = text.splitlines()
    path.write_text("\n".join([f"{headings},{heading}", *(f"{row},1" for row in rows)]))
    trials = (Bench().trial(own, load_chip("mlu370", card)) for own in read_measurements(path))
    timed = (f"{row},{own.at({}).seconds / unit}" for row, own in zip(rows, trials, strict=True))
    path.write_text("\n".join([f"{headings},{heading}", *timed]))
    return path


def test_operators_and_collectives_are_fitted_together(tmp_path):
    card = {"dram.efficiency": 0.7, "interconnect.latency_seconds": 2e-6}
    card["interconnect.bytes_per_second"] = 2e10
    paths = [timed_on(card, own, tmp_path / name, "us", 1e-6) for name, own in OPERATORS.items()]
    assert lite_mlu.fit(paths, list(card)).values == pytest.approx(card, rel=0.03)


def test_operators_take_what_their_bytes_do(tmp_path):
    card = {"dram.kind": "ideal", "dram.bytes_per_second": 1e10}
    card |= {"interconnect.bytes_per_second": 1e9}
    sizes = {
        "products": 4096 * 4096 * 2 / 1e10,
        "attention": 4 * 4096 * 2 * 2 * 64 * 2 / 1e10,
    }
    for name, seconds in sizes.items():
        path = timed_on(card, OPERATORS[name], tmp_path / name, "us", 1e-6)
        assert read_measurements(path)[0].seconds == pytest.approx(seconds, rel=0.03)
    path = timed_on(card, OPERATORS["collectives"], tmp_path / "c", "us", 1e-6)
    assert read_measurements(path)[1].seconds == pytest.approx(0.5e8 / 1e9, rel=0.01)


def test_serving_runs_fit_the_engine(tmp_path):
    config = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20_000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    card = {"engine.step_seconds": 1e-4, "engine.request_seconds": 2e-4}
    runs = "model,concurrency,input_tokens,output_tokens\n.,1,8,8\n.,4,8,8"
    path = timed_on(card, runs, tmp_path / "runs.csv", "tpot_ms", 1e-3)
    found = lite_mlu.fit(path, list(card), overrides=dict.fromkeys(card, 1.5e-4))
    assert found.values == pytest.approx(card, rel=0.03)


def test_an_efficiency_stays_within_one(tmp_path):
    faster = {"dram.bytes_per_cycle": 600}
    path = timed_on(faster, OPERATORS["products"], tmp_path / "a.csv", "us", 1e-6)
    found = lite_mlu.fit(path, ["dram.efficiency"], overrides={"dram.efficiency": 0.5})
    assert found.values["dram.efficiency"] == pytest.approx(1, abs=0.03)


def test_a_file_of_several_cards_needs_the_name_of_one(tmp_path):
    (tmp_path / "a.csv").write_text("card,m,n,k,us\nA100,1,8,8,1\nH100,1,8,8,2\n")
    assert [own.seconds for own in read_measurements(tmp_path / "a.csv", "h100")] == [2e-6]
    with pytest.raises(lite_mlu.Error, match="cards A100, H100"):
        read_measurements(tmp_path / "a.csv")
