import pytest

from mlu_sim import Error
from mlu_sim.chip import PRESETS, load_chip


@pytest.mark.parametrize(
    ("name", "cores", "per_core", "gigabytes"),
    [
        ("mlu220", 4, {"int8": 2048, "int16": 1024}, 25.6),
        ("mlu270", 16, {"int8": 4096, "int16": 2048}, 102.4),
        ("mlu290", 64, {"int8": 4096, "int16": 2048}, 1024),
        (
            "mlu370",
            32,
            {"int8": 4096, "int16": 2048, "float16": 1536, "bfloat16": 1536, "float32": 384},
            307.2,
        ),
    ],
)
def test_presets_have_the_published_peaks(name, cores, per_core, gigabytes):
    chip = load_chip(name)
    assert chip.peak_macs_per_cycle == {kind: cores * macs for kind, macs in per_core.items()}
    assert chip.dram.bytes_per_cycle * chip.clock_hz == pytest.approx(gigabytes * 1e9)


def test_a_file_as_people_save_it(tmp_path):
    text = "\ufeff" + PRESETS["mlu270"].read_text().replace("\n", " \r\n").replace(" = ", "\t=  ")
    path = tmp_path / "my chip é.toml"
    path.write_bytes(text.encode())
    assert load_chip(path) == load_chip("mlu270", {"name": "my chip é"})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"matrix.row": 8}, "Did you mean 'matrix.rows'"),
        ("mine.toml", "overrides is a dict"),
        ({"clusters": 0}, "clusters = 0"),
        ({"clusters": True}, "clusters"),
        ({"nram_bytes": -1}, "nram_bytes = -1"),
        ({"clock_hz": float("nan")}, "clock_hz"),
        ({"clusters": 2000, "cores_per_cluster": 4}, "limit of 4096"),
        ({"matrix.dataflow": "is"}, "'ws' or 'os'"),
        ({"dram.kind": "ddr5"}, "'lpddr4' or 'hbm2'"),
        ({"power.limit_watts": 20}, "not above the 29.4 W at rest"),
        ({"matrix.rate.int8": 1e-30}, "matrix.rate"),
    ],
)
def test_absurd_values_are_refused(overrides, message):
    with pytest.raises(Error, match=message):
        load_chip(overrides=overrides)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"clusters = ", "not a TOML file"),
        (b"clusters = 2", "cores_per_cluster"),
        ("a".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_files_are_named(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(Error, match=f"bad.toml.*{message}"):
        load_chip(tmp_path / "bad.toml")


@pytest.mark.parametrize(
    ("name", "teraflops", "gigabytes"),
    [("a100", 312, 2039), ("h100", 989, 3350), ("h200", 989, 4800)],
)
def test_server_presets_have_the_published_peaks(name, teraflops, gigabytes):
    chip = load_chip(name)
    assert round(2 * chip.peak_macs_per_cycle["bfloat16"] * chip.clock_hz / 1e12) == teraflops
    assert chip.dram_bytes_per_second == pytest.approx(gigabytes * 1e9)


def test_dram_is_given_by_the_second_or_by_the_cycle():
    chip = load_chip("mlu370", {"dram.bytes_per_second": 4e11})
    slower = load_chip(chip, {"clock_hz": 5e8})
    assert (chip.dram.bytes_per_cycle, slower.dram.bytes_per_cycle) == (400, 800)
    assert slower.area_mm2 == chip.area_mm2
    again = load_chip(slower, {"dram.bytes_per_cycle": 100})
    assert load_chip(again, {"clock_hz": 1e9}).dram_bytes_per_second == 1e11
