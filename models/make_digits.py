"""Train a digit classifier. Write it as ONNX in float and in int8, and for Paddle-Lite in int8.

    uv run --group models python models/make_digits.py

The data is the UCI "Optical Recognition of Handwritten Digits" set by E. Alpaydin and C. Kaynak
(CC BY 4.0), as scikit-learn ships it.
"""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from lite_mlu.frontends.paddle.messages import DATA_TYPES, message_class
from mlu_sim.dtypes import Array

HERE = Path(__file__).parent
TENSOR_KIND = 7


class Layer(NamedTuple):
    name: str
    input_step: float
    weights: Array  # [in, out]
    codes: Array
    steps: Array  # one for each output
    bias: Array


def train(images: Array, labels: Array) -> list[Layer]:
    network = MLPClassifier((64, 32), max_iter=1000, random_state=0).fit(images, labels)
    layers, x = [], images
    for number, (weights, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True)):
        steps = np.maximum(np.abs(weights).max(0), 1e-6).astype(np.float32) / 127
        codes = np.rint(weights / steps).astype(np.int8)
        input_step = float(np.float32(np.abs(x).max() / 127))
        layers.append(Layer(f"fc{number + 1}", input_step, weights, codes, steps, bias))
        x = np.maximum(x @ weights + bias, 0)
    return layers


def write_onnx(layers: list[Layer], path: Path, quantized: bool) -> None:
    nodes, weights, x = [], {}, "image"

    def add(kind: str, out: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [out], out, **attributes))
        return out

    for name, input_step, real, codes, steps, bias in layers:
        w, step = f"{name}.weights", f"{name}.input_step"
        weights[f"{name}.bias"] = bias
        if quantized:
            weights |= {step: np.array(input_step, np.float32), "zero": np.array(0, np.int8)}
            weights |= {f"{name}.codes": codes, f"{name}.steps": steps}
            x = add("QuantizeLinear", f"{name}.quantize", x, step, "zero")
            x = add("DequantizeLinear", f"{name}.dequantize", x, step, "zero")
            add("DequantizeLinear", w, f"{name}.codes", f"{name}.steps", axis=1)
        else:
            weights[w] = real
        x = add("Gemm", name, x, w, f"{name}.bias")
        x = (
            add("Softmax", "probabilities", x)
            if name == layers[-1].name
            else add("Relu", f"{name}.relu", x)
        )
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 64])],
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )


def write_paddle_lite(layers: list[Layer], folder: Path) -> None:
    program, weights = message_class("Program")(), {}
    block = program.blocks.add()
    codes = {dtype: code for code, dtype in DATA_TYPES.items()}

    def declare(name: str, dtype: Any, dims: tuple[int, ...]) -> Any:
        variable = block.vars.add(name=name, persistable=name in weights)
        variable.type.kind = TENSOR_KIND
        variable.type.dense.tensor.data_type = codes[np.dtype(dtype)]
        variable.type.dense.tensor.dims.extend(dims)
        return variable.type.dense.tensor

    def add(
        kind: str, inputs: dict[str, str], out: str, kernel: str = "def", **values: Any
    ) -> None:
        op = block.ops.add(type=kind)
        op.outputs.add(name="Out", variables=[out])
        for slot, name in inputs.items():
            op.inputs.add(name=slot, variables=[name])
        for name, value in (
            values | {"__@kernel_type_attr@__": f"{kind}/{kernel}".encode()}
        ).items():
            fields = {
                int: (0, "i"),
                float: (1, "f"),
                bytes: (2, "s"),
                list: (4, "floats"),
                bool: (6, "b"),
            }
            number, field = fields[type(value)]
            op.attrs.add(name=name, type=number, **{field: value})

    declare("image", np.float32, (-1, 64))
    add("feed", {"X": "feed"}, "image", col=0)
    add("calib", {"Input": "image"}, x := "codes", "fp32_to_int8", scale=layers[0].input_step)
    for layer, after in zip(layers, [*layers[1:], None], strict=True):
        weights |= {f"{layer.name}.w": layer.codes, f"{layer.name}.b": layer.bias}
        scales = {"input_scale": layer.input_step, "weight_scale": layer.steps.tolist()}
        ending = {"output_scale": after.input_step, "activation_type": b"relu"} if after else {}
        inputs = {"Input": x, "W": f"{layer.name}.w", "Bias": f"{layer.name}.b"}
        kernel = "int8out" if after else "fp32out"
        add("fc", inputs, x := layer.name, kernel, enable_int8=True, **scales, **ending)
    add("softmax", {"X": x}, "probabilities", axis=-1)
    add("fetch", {"X": "probabilities"}, "fetch", col=0)
    parameters = b""
    for name, array in sorted(weights.items()):
        description = declare(name, array.dtype, array.shape).SerializeToString()
        parameters += (
            struct.pack("<IQIi", 0, 0, 0, len(description)) + description + array.tobytes()
        )
    folder.mkdir(exist_ok=True)
    (folder / "model").write_bytes(program.SerializeToString())
    (folder / "params").write_bytes(parameters)


def main() -> None:
    digits = load_digits()
    images = (digits.data / 16).astype(np.float32)
    seen, unseen, seen_labels, labels = train_test_split(
        images, digits.target, test_size=200, random_state=0
    )
    layers = train(seen, seen_labels)
    write_onnx(layers, HERE / "digits_float.onnx", quantized=False)
    write_onnx(layers, HERE / "digits_int8.onnx", quantized=True)
    write_paddle_lite(layers, HERE / "digits_int8_paddle")
    np.savez_compressed(HERE / "digits.npz", image=unseen)
    np.save(HERE / "digits_labels.npy", labels.astype(np.uint8))


if __name__ == "__main__":
    main()
