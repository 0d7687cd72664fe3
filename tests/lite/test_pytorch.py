"""These run where PyTorch and onnxscript are installed."""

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
