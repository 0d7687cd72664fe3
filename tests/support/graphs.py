"""Small ONNX models, and onnxruntime as their oracle."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import lite_mlu

ROOT = Path(__file__).parents[2]
MODELS = ROOT / "models"
SMALL_CORES = {"nram_bytes": 16384, "wram_bytes": 16384, "clusters": 2}
# So small that every operator of a test is cut into many tiles, on an awkward number of cores.
TINY_CHIP = {
    "clusters": 3,
    "cores_per_cluster": 2,
    "nram_bytes": 2048,
    "wram_bytes": 1024,
    "sram_bytes": 4096,
    "matrix.rows": 5,
    "matrix.cols": 3,
}


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def whole(*shape):
    """Floats whose sums are exact in any order."""
    return (floats(*shape) * 3).round()


def integers(dtype, *shape, seed=0):
    info = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(info.min, info.max, shape, dtype, True)


class Net:
    """Builds a model: `net.Relu(net.input(array))`. Arrays among the inputs become weights."""

    def __init__(self, opset=21):
        self.opset, self.nodes, self.weights, self.feeds, self.declared = opset, [], {}, {}, {}

    def input(self, array, name=None, shape=None):
        name = name or f"x{len(self.feeds) or ''}"
        self.feeds[name], self.declared[name] = array, shape or [None] * array.ndim
        return name

    def weight(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.float32(value) if isinstance(value, float) else np.asarray(value)
        return name

    def __getattr__(self, kind):
        if not kind[0].isupper():
            raise AttributeError(kind)

        def add(*inputs, outputs=1, name=None, **attributes):
            names = [
                x if isinstance(x, str) else "" if x is None else self.weight(x) for x in inputs
            ]
            stem = f"{kind.lower()}{len(self.nodes)}"
            results = [stem] if outputs == 1 else [f"{stem}_{i}" for i in range(outputs)]
            name = stem if name is None else name
            self.nodes.append(helper.make_node(kind, names, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), self.declared[name]
            )
            for name, x in self.feeds.items()
        ]
        results = map(helper.make_empty_tensor_value_info, outputs or self.nodes[-1].output)
        weights = [numpy_helper.from_array(np.asarray(w), name) for name, w in self.weights.items()]
        graph = helper.make_graph(self.nodes, "test", inputs, list(results), weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def contrib(net, kind, *inputs, **attributes):
    """One of onnxruntime's own operators."""
    return getattr(net, kind)(*inputs, domain="com.microsoft", **attributes)


def mlp(widths=(16, 24, 8), batch=4):
    net = Net()
    x = net.input(floats(batch, widths[0]), shape=["batch", widths[0]])
    for i, shape in enumerate(itertools.pairwise(widths)):
        weights = floats(*shape, seed=i) * shape[0] ** -0.5
        x = net.Relu(net.Gemm(x, weights, floats(shape[1], seed=i), name=f"fc{i}"))
    return net


def onnxruntime_outputs(model, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(got, want, tolerance=2e-5):
    """Floats agree to a share of the largest value; integers to within `tolerance` steps."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "biu":
        assert np.abs(got.astype(np.int64) - want).max(initial=0) <= int(tolerance)
    else:
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * max(scale, 1e-3))


def check(net, *outputs, tolerance=2e-5, host=(), **options):
    """Run on the default chip and on a tiny one, and compare with onnxruntime."""
    proto = net.model(*outputs)
    expected = onnxruntime_outputs(proto, net.feeds)
    for overrides in (TINY_CHIP, None):
        result = lite_mlu.load(proto, overrides=overrides, **options).run(net.feeds)
        assert {op.type for op in result.report.host_ops} == set(host)
        for got, want in zip(result.outputs.values(), expected, strict=True):
            assert_close(got, want, tolerance)
    return result


def only(outputs):
    (value,) = outputs.values()
    return value


def program_of(net, *outputs, **options):
    model = lite_mlu.load(net.model(*outputs), **options)
    (build,) = model.plan({name: x.shape for name, x in net.feeds.items()}).builds
    return build.program


def save_with_external_data(net, folder):
    folder.mkdir(exist_ok=True)
    path = folder / "m.onnx"
    onnx.save(net.model(), path, save_as_external_data=True, location="m.data", size_threshold=0)
    return path
