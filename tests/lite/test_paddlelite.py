"""Paddle-Lite's interface, its first conv and its partition config."""

import numpy as np
import pytest

import lite_mlu
from lite_mlu import paddlelite as lite
from support.graphs import assert_close, floats, integers, only
from support.paddle_programs import Program

FILTER, MEAN, STD = floats(4, 3, 1, 1), [120, 110, 100], [58, 57, 59]


@pytest.fixture
def folder(tmp_path):
    program = Program(floats(1, 3, 6, 5))
    y = program.add("conv2d", out="a", slot="Output", Input="x", Filter=FILTER)
    y = program.add("relu", out="c", X=program.add("relu", out="b", X=y))
    return program.write(tmp_path, program.add("tanh", out="y", X=y))


def expected(x):
    return np.tanh(np.maximum(np.einsum("nchw,oc->nohw", x, FILTER[..., 0, 0]), 0)).astype(
        np.float32
    )


def config_for(folder):
    config = lite.CxxConfig()
    config.set_model_file(str(folder / "model.pdmodel"))
    config.set_param_file(str(folder / "model.pdiparams"))
    config.set_valid_places([lite.Place(lite.TargetType.MLU), lite.Place(lite.TargetType.X86)])
    return config


def test_a_script_at_two_shapes_and_back_builds_twice(folder):
    predictor = lite.create_paddle_predictor(config_for(folder))
    assert (predictor.get_input_names(), predictor.get_output_names()) == (["x"], ["y"])
    for shape in [(1, 3, 6, 5), (2, 3, 9, 4), (1, 3, 6, 5)]:
        predictor.get_input(0).from_numpy(floats(*shape))
        predictor.run()
        assert_close(predictor.get_output_by_name("y").numpy(), expected(floats(*shape)))
    assert predictor.model.builds == 2


def test_the_older_style_of_lists(folder):
    config, x = lite.CxxConfig(), floats(1, 3, 2, 2)
    config.set_model_dir(str(folder))
    config.set_mlu_core_version(lite.MLUCoreVersion.LITE_MLU_270)
    config.set_mlu_core_number(8)
    predictor = lite.create_paddle_predictor(config)
    tensor = predictor.get_input_by_name("x")
    tensor.resize([1, 3, 2, 2])
    tensor.set_float_data(x.ravel().tolist())
    predictor.run()
    assert predictor.get_output(0).shape() == [1, 4, 2, 2]
    assert_close(np.float32(predictor.get_output(0).float_data()), expected(x).ravel())
    assert (predictor.report.chip.name, predictor.report.chip.clusters) == ("mlu270", 2)


@pytest.mark.parametrize("first_conv", [True, False])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_first_conv_and_input_layout(folder, layout, first_conv):
    config, pixels = config_for(folder), integers(np.uint8, 2, 6, 5, 3)
    config.set_mlu_input_layout(lite.DataLayoutType[layout])
    normal = (pixels - np.float32(MEAN)) / np.float32(STD)
    if first_conv:
        config.set_mlu_use_first_conv(True)
        config.set_mlu_first_conv_mean(MEAN)
        config.set_mlu_first_conv_std(STD)
    predictor, given = lite.create_paddle_predictor(config), pixels if first_conv else normal
    predictor.get_input(0).from_numpy(given if layout == "NHWC" else given.transpose(0, 3, 1, 2))
    predictor.run()
    assert_close(predictor.get_output(0).numpy(), expected(normal.transpose(0, 3, 1, 2)))
    assert not predictor.report.host_ops


def test_mistakes_are_named(folder):
    config = config_for(folder)
    predictor = lite.create_paddle_predictor(config)
    with pytest.raises(lite_mlu.Error, match="'x' has no data"):
        predictor.run()
    with pytest.raises(lite_mlu.Error, match="none at index 1"):
        predictor.get_input(1)
    config.set_mlu_core_number(6)
    with pytest.raises(lite_mlu.Error, match="not on 6"):
        lite.create_paddle_predictor(config)


def host_names(folder, **options):
    x = floats(1, 3, 6, 5)
    result = lite_mlu.load(folder, **options).run({"x": x})
    assert_close(only(result.outputs), expected(x))
    return [op.name for op in result.report.host_ops]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("relu", ["b", "c"]),
        ("relu:b", ["c"]),
        ("relu::b\nconv2d:x,w0:a", ["a", "b"]),
        ("\ufeff\r\n  relu : : b \r\n\r\n conv2d:x , w0,:a\t\r\n", ["a", "b"]),
    ],
)
def test_partition_config(folder, text, kept):
    (folder / "config.txt").write_bytes(text.encode())
    assert host_names(folder, partition_config=folder / "config.txt") == kept


@pytest.mark.parametrize(
    "variable", ["SUBGRAPH_PARTITION_CONFIG_FILE", "SUBGRAPH_CUSTOM_PARTITION_CONFIG_FILE"]
)
def test_partition_config_from_the_environment(folder, variable, monkeypatch):
    (folder / "config.txt").write_text("tanh\nrelu:nothing\n")
    monkeypatch.setenv(variable, str(folder / "config.txt"))
    with pytest.warns(UserWarning, match="'relu:nothing' matches no operator"):
        assert host_names(folder) == ["y"]


def test_a_malformed_line_is_refused(folder):
    (folder / "config.txt").write_text("relu\nrelu:a:b:c\n")
    with pytest.raises(lite_mlu.Error, match=r"config\.txt, line 2"):
        lite_mlu.load(folder, partition_config=folder / "config.txt")


def test_small_subgraphs_go_to_the_host(folder):
    (folder / "config.txt").write_text("relu:b\n")
    assert host_names(folder, partition_config=folder / "config.txt", min_subgraph_size=2) == [
        "c",
        "y",
    ]


def test_a_saved_model_keeps_its_settings_in_a_mobile_config(folder):
    config, x = config_for(folder), floats(1, 3, 2, 2)
    config.set_mlu_core_number(4)
    config.set_nnadapter_device_names(["cambricon_mlu"])
    config.set_nnadapter_context_properties("CAMBRICON_MLU_BUILD_CONFIG_FILE_PATH=")
    config.set_nnadapter_model_cache_dir(str(folder))
    config.set_passes_internal(["fp16_attribute_pass"])
    config.add_discarded_pass("lite_conv_bn_fuse_pass")
    lite.create_paddle_predictor(config).save_optimized_model(str(folder / "opt.v1"))
    mobile = lite.MobileConfig()
    mobile.set_model_from_file(str(folder / "opt.v1.nb"))
    predictor = lite.create_paddle_predictor(mobile)
    predictor.get_input(0).from_numpy(x)
    predictor.run()
    assert_close(predictor.get_output(0).numpy(), expected(x))
    assert predictor.report.chip.cores == 4


@pytest.mark.parametrize(("quantizes", "tolerance"), [(False, 2e-5), (True, 2e-2)])
def test_opt_writes_what_a_mobile_config_reads(folder, quantizes, tolerance):
    opt = lite.Opt()
    opt.set_quant_model(quantizes)
    opt.set_quant_type("QUANT_INT8")
    opt.run_optimize(str(folder), "", "", "naive_buffer", "arm", str(folder / "out"))
    config = lite.MobileConfig()
    config.set_model_from_file(str(folder / "out.nb"))
    model, x = config.load(), floats(1, 3, 6, 5)
    assert model.options.weights == ("int8" if quantizes else "model")
    assert_close(only(model.run({"x": x}).outputs), expected(x), tolerance)


def test_opt_lists_operators_and_says_what_it_lacks(folder, capsys):
    opt = lite.Opt()
    opt.print_supported_ops()
    assert "conv2d" in capsys.readouterr().out.split()
    opt.set_model_dir(str(folder))
    with pytest.raises(lite_mlu.Error, match="set_optimize_out"):
        opt.run()
