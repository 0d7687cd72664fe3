"""The models that are timed. Speed does not depend on the weights, so the ResNets' are random."""

import itertools
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

from mlu_sim.dtypes import BFLOAT16, Array

NAMES: tuple[str, ...] = ("mlp", "deep-mlp", "resnet18", "resnet50", "mobilenet", "minilm")
NAMES += ("resnet18-int8", "resnet50-int8", "minilm-int8")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = {"minilm": "onnx/model.onnx", "minilm-int8": "onnx/model_quantized.onnx"}


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.random = np.random.default_rng(0)

    def add(self, kind: str, *inputs: str | Array, **attributes: Any) -> str:
        names = []
        for value in inputs:
            if not isinstance(value, str):
                self.weights.append(numpy_helper.from_array(value, f"w{len(self.weights)}"))
            names.append(value if isinstance(value, str) else self.weights[-1].name)
        name = f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def conv(
        self, x: str, channels: int, filters: int, size: int, stride: int = 1, group: int = 1
    ) -> str:
        channels //= group
        weights = self.random.standard_normal((filters, channels, size, size), np.float32)
        weights /= size * channels**0.5
        y = self.add("Conv", x, weights, strides=[stride] * 2, pads=[size // 2] * 4, group=group)
        return self.add(
            "BatchNormalization", y, *self.random.uniform(0.4, 0.6, (4, filters)).astype("f")
        )

    def model(self, dtype: int, shape: list[int | str], out_rank: int) -> onnx.ModelProto:
        x = helper.make_tensor_value_info("image", dtype, shape)
        out_type = TensorProto.FLOAT if dtype == TensorProto.FLOAT else TensorProto.INT32
        y = helper.make_tensor_value_info(self.nodes[-1].name, out_type, [None] * out_rank)
        graph = helper.make_graph(self.nodes, "benchmark", [x], [y], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet(blocks: tuple[int, ...], bottleneck: bool) -> onnx.ModelProto:
    net, channels = _Writer(), 64
    x = net.add("Relu", net.conv("image", 3, 64, 7, 2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, count in enumerate(blocks):
        for block in range(count):
            width, stride = 64 << stage, 2 if stage and not block else 1
            plain = [(width, 3, stride), (width, 3, 1)]
            layers = [(width, 1, 1), plain[0], (4 * width, 1, 1)] if bottleneck else plain
            y, depth = x, channels
            for i, (filters, size, step) in enumerate(layers):
                y, depth = (
                    net.conv(net.add("Relu", y) if i else y, depth, filters, size, step),
                    filters,
                )
            shortcut = (
                x if (depth, stride) == (channels, 1) else net.conv(x, channels, depth, 1, stride)
            )
            x, channels = net.add("Relu", net.add("Add", y, shortcut)), depth
    pooled = net.add("Flatten", net.add("GlobalAveragePool", x))
    net.add("Gemm", pooled, net.random.standard_normal((channels, 1000), np.float32))
    return net.model(TensorProto.FLOAT, ["batch", 3, 224, 224], 2)


def mobilenet() -> onnx.ModelProto:
    """The first version, in which every other layer is depthwise."""
    net, channels = _Writer(), 32
    x = net.add("Relu", net.conv("image", 3, channels, 3, 2))
    for filters in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if filters > max(channels, 64) else 1
        x = net.add("Relu", net.conv(x, channels, channels, 3, stride, group=channels))
        x, channels = net.add("Relu", net.conv(x, channels, filters, 1)), filters
    pooled = net.add("Flatten", net.add("GlobalAveragePool", x))
    net.add("Gemm", pooled, net.random.standard_normal((channels, 1000), np.float32))
    return net.model(TensorProto.FLOAT, ["batch", 3, 224, 224], 2)


def mlp(depth: int = 4) -> onnx.ModelProto:
    net, x = _Writer(), "image"
    for _ in range(depth):
        weights = net.random.standard_normal((1024, 1024), np.float32) / 24
        x = net.add("Relu", net.add("Gemm", x, weights, weights[0]))
    return net.model(TensorProto.FLOAT, ["batch", 1024], 2)


def mixture(folder: Path) -> Path:
    """A checkpoint of Mixtral's kind, with SmolLM2's vocabulary."""
    width, hidden, layers, experts, words = 512, 1024, 8, 16, 49152
    sizes = {"hidden_size": width, "intermediate_size": hidden, "vocab_size": words}
    counts = {"num_hidden_layers": layers, "num_local_experts": experts, "num_attention_heads": 8}
    folder.mkdir()
    config = {"model_type": "mixtral", "dtype": "bfloat16", "eos_token_id": None, **sizes, **counts}
    (folder / "config.json").write_text(json.dumps(config))
    layer = {f"self_attn.{role}_proj": (width, width) for role in "qkvo"}
    layer |= {f"{place}_layernorm": (width,) for place in ("input", "post_attention")}
    layer["block_sparse_moe.gate"] = experts, width
    matrices = {"w1": (hidden, width), "w2": (width, hidden), "w3": (hidden, width)}
    for expert, (name, shape) in itertools.product(range(experts), matrices.items()):
        layer[f"block_sparse_moe.experts.{expert}.{name}"] = shape
    shapes = {f"model.layers.{n}.{name}": own for n in range(layers) for name, own in layer.items()}
    shapes |= {"lm_head": (words, width), "model.embed_tokens": (words, width)}
    shapes["model.norm"] = (width,)
    random = np.random.default_rng(0)
    weights = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.04, shape).astype(BFLOAT16)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    return folder


def endless_smollm2(folder: Path) -> Path:
    """Without its end token, so that a text is as long as is asked for."""
    from huggingface_hub import hf_hub_download

    folder.mkdir()
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).symlink_to(hf_hub_download(SMOLLM2, name))
    config = json.loads(Path(hf_hub_download(SMOLLM2, "config.json")).read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
    return folder


def gemm(m: int, n: int, k: int) -> onnx.ModelProto:
    net = _Writer()
    net.add("MatMulInteger", "image", net.random.integers(-127, 128, (k, n), np.int8))
    return net.model(TensorProto.INT8, [m, k], 2)


def convolution(batch: int, channels: int, side: int) -> onnx.ModelProto:
    """3 x 3, in int8."""
    net = _Writer()
    weights = net.random.integers(-127, 128, (channels, channels, 3, 3), np.int8)
    net.add("ConvInteger", "image", weights, pads=[1] * 4)
    return net.model(TensorProto.INT8, [batch, channels, side, side], 4)


def feeds_for(name: str, batch: int = 1) -> dict[str, Array]:
    random = np.random.default_rng(0)
    if name.endswith("mlp"):
        rows = 512 if name == "mlp" else 16
        return {"image": random.standard_normal((rows * batch, 1024), np.float32)}
    if name in MINILM:
        ids = random.integers(2000, 9000, (batch, 128))
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return {"image": random.standard_normal((batch, 3, 224, 224), np.float32)}


def path_of(name: str, folder: Path) -> Path:
    """`folder/name/model.onnx`, which is made if it is not there."""
    path = folder / name / "model.onnx"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    if name in MINILM:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", MINILM[name]), path)
    elif name.endswith("mlp"):
        onnx.save(mlp(4 if name == "mlp" else 100), path)
    elif name == "mobilenet":
        onnx.save(mobilenet(), path)
    elif name == "smollm2":
        raise SystemExit(f"First run: optimum-cli export onnx --model {SMOLLM2} {path.parent}")
    elif name.endswith("-int4"):
        _quantize_weights(path_of(name.removesuffix("-int4"), folder), path)
    elif name.endswith("-int8"):
        _quantize(path_of(name.removesuffix("-int8"), folder), path)
    else:
        blocks = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}[name]
        onnx.save(resnet(blocks, bottleneck=name == "resnet50"), path)
    return path


def _quantize(source: Path, target: Path) -> None:
    from onnxruntime import quantization

    batches = [feeds_for("resnet")]

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Array] | None:
            return batches.pop() if batches else None

    quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
    quantization.quantize_static(target, target, Reader(), per_channel=True)


def _quantize_weights(source: Path, target: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def attention(heads: int, shared: int, queries: int, keys: int, causal: bool) -> onnx.ModelProto:
    """In float16, with heads of 128."""
    shapes = {
        "q": [1, heads, queries, 128],
        "k": [1, shared, keys, 128],
        "v": [1, shared, keys, 128],
    }
    inputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT16, s) for n, s in shapes.items()]
    node = helper.make_node("Attention", list(shapes), ["y"], is_causal=int(causal))
    graph = helper.make_graph(
        [node], "benchmark", inputs, [helper.make_empty_tensor_value_info("y")]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])


if __name__ == "__main__":
    print(path_of(sys.argv[1], Path(__file__).parent / "models"))
