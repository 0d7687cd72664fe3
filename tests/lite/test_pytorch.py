"""These run where PyTorch and onnxscript are installed."""

import itertools
import json

import numpy as np
import pytest

import lite_mlu
from support.graphs import assert_close, floats, only

torch = pytest.importorskip("torch")
X = floats(2, 3, 6, 6)


def network():
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Dropout(), torch.nn.GELU()
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("examples", [X, (torch.tensor(X),), {"input": X}])
def test_a_module_runs_as_after_eval_and_keeps_its_mode(examples):
    module = network()
    module[1].eval()
    result = lite_mlu.load(module, example_inputs=examples).run({"input": X})
    assert [layer.training for layer in module] == [True, False, True, True]
    assert_close(only(result.outputs), module.eval()(torch.tensor(X)).detach().numpy())


@pytest.mark.parametrize(
    ("examples", "message"), [(None, "needs example_inputs"), (X[:, :2], "could not export")]
)
def test_examples_are_needed_and_must_fit(examples, message):
    with pytest.raises(lite_mlu.Error, match=message):
        lite_mlu.load(network(), example_inputs=examples)


class Difference(torch.nn.Module):
    def forward(self, a, b):
        return a - 2 * b


@pytest.mark.parametrize("named", [False, True])
def test_a_tensor_that_is_given_twice_is_two_inputs(named):
    x = torch.tensor(X)
    model = lite_mlu.load(Difference(), example_inputs={"a": x, "b": x} if named else (x, x))
    assert_close(only(model.run({"a": X, "b": 3 * X}).outputs), -5 * X)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_feed_may_need_gradients(dtype):
    x = torch.tensor(X.round(), dtype=dtype, requires_grad=True)
    model = lite_mlu.load(Difference(), example_inputs=(X, X))
    assert_close(only(model.run({"a": x, "b": x * 2}).outputs), -3 * X.round())


class Pair(torch.nn.Module):
    def forward(self, x):
        return {"twice": 2 * x, "sums": x.sum(1)}


def test_outputs_keep_their_names_and_axes_are_free():
    model = lite_mlu.load(Pair(), example_inputs=floats(1, 4))
    assert model.shapes() == {"x": (1, 4)}
    outputs = model.run({"x": (x := floats(3, 9))}).outputs
    assert_close(outputs["sums"], x.sum(1))
    assert list(outputs) == ["twice", "sums"]


def test_dynamic_shapes_say_otherwise():
    free = {"x": {1: torch.export.Dim("length", max=9)}}
    model = lite_mlu.load(Pair(), example_inputs=floats(2, 4), dynamic_shapes=free)
    assert model.run({"x": floats(2, 9)}).outputs["twice"].shape == (2, 9)
    for shape in [(3, 4), (2, 10)]:
        with pytest.raises(lite_mlu.Error, match="has shape"):
            model.estimate({"x": shape})


@pytest.mark.parametrize(
    "test", [lambda a, b: a > 5, lambda a, b: a == 1, lambda a, b: a % 2, lambda a, b: a + b > 9]
)
def test_a_branch_on_a_size_is_never_taken_wrongly(test, tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x + 1 if test(*x.shape) else x - 1

    lite_mlu.load(Branching(), example_inputs=floats(4, 3)).save(tmp_path / "m.lmlu")
    model, refused = lite_mlu.load(tmp_path / "m.lmlu"), 0
    for shape in itertools.product(range(1, 9), (3, 5)):
        try:
            got = only(model.run({"x": (x := floats(*shape))}).outputs)
        except lite_mlu.Error:
            refused += 1
        else:
            assert_close(got, x + 1 if test(*shape) else x - 1)
    assert 0 < refused < 16


def test_a_program_and_its_file(tmp_path):
    module = network().eval()
    program = torch.export.export(module, (torch.tensor(X),))
    torch.export.save(program, tmp_path / "m.pt2")
    for model in (program, tmp_path / "m.pt2"):
        got = only(lite_mlu.load(model).run({"input": X}).outputs)
        assert_close(got, module(torch.tensor(X)).detach().numpy())


def test_a_module_on_the_meta_device_is_only_estimated(tmp_path):
    with torch.device("meta"):
        model = lite_mlu.load(torch.nn.Linear(3000, 2000), example_inputs=torch.empty(2, 3000))
    assert model.estimate({"input": (5, 3000)}).macs == {"float32": 5 * 3000 * 2000}
    for use in (lambda: model.run({"input": floats(2, 3000)}), lambda: model.save(tmp_path / "m")):
        with pytest.raises(lite_mlu.Error, match="no weights"):
            use()


def test_a_folder_is_exported_once_and_needs_all_its_tensors(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 48, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 50}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    module = transformers.BertForSequenceClassification(config).eval()
    module.save_pretrained(folder := tmp_path / "bert")
    monkeypatch.setenv("LITE_MLU_CACHE", str(tmp_path / "cache"))
    lite_mlu.load(folder)
    ids = np.arange(21).reshape(3, 7)
    feeds = {"input_ids": ids, "attention_mask": ids % 7 < 5, "token_type_ids": ids % 2}
    want = module(**{name: torch.tensor(x) for name, x in feeds.items()}).logits.detach().numpy()
    with monkeypatch.context() as patch:
        patch.setattr(torch.export, "export", None)
        assert_close(lite_mlu.load(folder).run(feeds).outputs["logits"], want)
    config.num_hidden_layers = 2
    config.save_pretrained(folder)
    with pytest.raises(lite_mlu.Error, match="has no tensor"):
        lite_mlu.load(folder)


def test_a_folders_own_code_is_never_run(tmp_path):
    pytest.importorskip("transformers")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(lite_mlu.Error, match="never run"):
        lite_mlu.load(tmp_path)
