"""Writes the networks of mlu370.csv into models/, with weights that only stand in for an estimate.

They lack the normalization of the input, the detection heads and BERT's embeddings.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

FOLDER = Path(__file__).with_name("models")
STEP = np.float32(1 / 32)  # of every int8 tensor


class Tensor(NamedTuple):
    name: str
    channels: int


class Writer:
    """In int8, each layer stands between quantizers."""

    def __init__(self, number_format: str) -> None:
        self.stored = np.dtype(number_format)
        self.is_quantized = number_format == "int8"
        self.real = np.dtype(np.float32) if self.is_quantized else self.stored
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.random = np.random.default_rng(1)

    def emit(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        names = [own if isinstance(own, str) else self._constant(own) for own in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, value: Any) -> str:
        array = np.array(value, self.real if type(value) is float else None)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def decoded(self, name: str) -> str:
        return self.emit("DequantizeLinear", name, STEP, np.int8(0)) if self.is_quantized else name

    def encoded(self, name: str) -> str:
        return self.emit("QuantizeLinear", name, STEP, np.int8(0)) if self.is_quantized else name

    def layer(self, kind: str, x: Tensor, *others: Any, **attributes: Any) -> Tensor:
        result = self.emit(kind, x.name, *others, **attributes)
        return x._replace(name=self.decoded(self.encoded(result)))

    def biases(self, count: int) -> np.ndarray:
        return self.random.random(count).astype(self.real)

    def filters(self, *shape: int) -> str:
        """One column that is repeated, so that the file is small and no two layers are alike."""
        column = self.random.integers(-99, 99, (shape[0], *[1] * (len(shape) - 1)))
        return self.decoded(self.emit("Expand", column.astype(self.stored), shape))

    def conv(
        self, x: Tensor, count: int, size: int, stride: int = 1, then: str = "Relu", groups: int = 1
    ) -> Tensor:
        w = self.filters(count, x.channels // groups, size, size)
        geometry = {"strides": [stride, stride], "pads": [size // 2] * 4, "group": groups}
        sums = self.emit("Conv", x.name, w, self.biases(count), **geometry)
        return self.layer(then, Tensor(sums, count))

    def dense(self, x: Tensor, count: int) -> Tensor:
        sums = self.emit("MatMul", x.name, self.filters(x.channels, count))
        return Tensor(self.emit("Add", sums, self.biases(count)), count)

    def pool(self, x: Tensor, size: int, stride: int, pads: tuple[int, int] = (0, 0)) -> Tensor:
        geometry = {"strides": [stride, stride], "pads": np.repeat(pads, 2).tolist()}
        return self.layer("MaxPool", x, kernel_shape=[size, size], **geometry)

    def model(self, shape: tuple[int, ...], outputs: list[Tensor]) -> onnx.ModelProto:
        kind = helper.np_dtype_to_tensor_dtype(self.stored)
        x = helper.make_tensor_value_info("x", kind, ["batch", *shape])
        results = [helper.make_empty_tensor_value_info(self.encoded(y.name)) for y in outputs]
        graph = helper.make_graph(self.nodes, "measured", [x], results, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet50(net: Writer, x: Tensor) -> list[Tensor]:
    x = net.pool(net.conv(x, 64, 7, stride=2), 3, 2, pads=(1, 1))
    for stage, blocks in enumerate((3, 4, 6, 3)):
        narrow = 64 << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            middle = net.conv(net.conv(x, narrow, 1), narrow, 3, stride)
            branch = net.conv(middle, 4 * narrow, 1, then="Identity")
            trunk = x if block else net.conv(x, 4 * narrow, 1, stride, then="Identity")
            x = net.layer("Relu", branch._replace(name=net.emit("Add", trunk.name, branch.name)))
    pooled = x._replace(name=net.emit("GlobalAveragePool", x.name))
    return [net.dense(net.layer("Flatten", pooled), 1000)]


def vgg16(net: Writer, x: Tensor) -> list[Tensor]:
    for stage, convolutions in enumerate((2, 2, 3, 3, 3)):
        for _ in range(convolutions):
            x = net.conv(x, min(64 << stage, 512), 3)
        x = net.pool(x, 2, 2)
    x = net.layer("Flatten", x)._replace(channels=512 * 7 * 7)
    for _ in range(2):
        x = net.layer("Relu", net.dense(x, 4096))
    return [net.dense(x, 1000)]


def mobilenetv2(net: Writer, x: Tensor) -> list[Tensor]:
    """As ported to Caffe, which halves the image one stage later than the paper does."""
    x = net.conv(x, 32, 3, stride=2)
    widths = np.repeat([16, 24, 32, 64, 96, 160, 320], [1, 2, 3, 4, 3, 3, 1]).tolist()
    for block, width in enumerate(widths):
        repeats = width == x.channels
        wide = net.conv(x, x.channels * (6 if block else 1), 1)
        stride = 2 if width in (24, 32, 96, 160) and not repeats else 1
        wide = net.conv(wide, wide.channels, 3, stride, groups=wide.channels)
        narrow = net.conv(wide, width, 1, then="Identity")
        x = net.layer("Add", x, narrow.name) if repeats else narrow
    pooled = net.layer("GlobalAveragePool", net.conv(x, 1280, 1))
    return [net.conv(pooled, 1000, 1, then="Identity")]


def yolov3_tiny(net: Writer, x: Tensor) -> list[Tensor]:
    def leaky(x: Tensor, count: int, size: int) -> Tensor:
        return net.conv(x, count, size, then="LeakyRelu")

    def head(x: Tensor, count: int) -> Tensor:
        return net.conv(leaky(x, count, 3), 255, 1, then="Identity")

    for stage in range(5):
        detail = leaky(x, 16 << stage, 3)
        x = net.pool(detail, 2, 2)
    x = net.pool(leaky(x, 512, 3), 2, 1, pads=(0, 1))
    x = leaky(leaky(x, 1024, 3), 256, 1)
    coarse = head(x, 512)
    enlarged = net.layer("Resize", leaky(x, 128, 1), "", np.array([1, 1, 2, 2], np.float32))
    joined = net.layer("Concat", enlarged, detail.name, axis=1)
    return [coarse, head(joined._replace(channels=384), 256)]


def yolov3(net: Writer, x: Tensor) -> list[Tensor]:
    def leaky(x: Tensor, count: int, size: int, stride: int = 1) -> Tensor:
        return net.conv(x, count, size, stride, then="LeakyRelu")

    x, stages = leaky(x, 32, 3), []
    for blocks in (1, 2, 8, 8, 4):
        x = leaky(x, 2 * x.channels, 3, stride=2)
        for _ in range(blocks):
            x = net.layer("Add", x, leaky(leaky(x, x.channels // 2, 1), x.channels, 3).name)
        stages.append(x)
    heads: list[Tensor] = []
    for detail in stages[:1:-1]:
        narrow = detail.channels // 2
        if heads:
            enlarged = net.layer("Resize", leaky(x, narrow, 1), "", np.float32([1, 1, 2, 2]))
            x = net.layer("Concat", enlarged, detail.name, axis=1)._replace(channels=3 * narrow)
        for count, size in [(narrow, 1), (2 * narrow, 3)] * 2 + [(narrow, 1)]:
            x = leaky(x, count, size)
        heads.append(net.conv(leaky(x, 2 * narrow, 3), 255, 1, then="Identity"))
    return heads


def arcface(net: Writer, x: Tensor) -> list[Tensor]:
    """The improved ResNet-100."""

    def with_slopes(x: Tensor, count: int) -> Tensor:
        sums = net.emit(
            "Conv", x.name, net.filters(count, x.channels, 3, 3), net.biases(count), pads=[1] * 4
        )
        return net.layer("PRelu", Tensor(sums, count), net.biases(count)[:, None, None])

    x = with_slopes(x, 64)
    for stage, blocks in enumerate((3, 13, 30, 3)):
        width = 64 << stage
        for block in range(blocks):
            normal = net.layer("BatchNormalization", x, *(net.biases(x.channels) for _ in range(4)))
            branch = net.conv(with_slopes(normal, width), width, 3, 1 if block else 2, "Identity")
            trunk = x if block else net.conv(x, width, 1, 2, "Identity")
            x = net.layer("Add", branch, trunk.name)
    return [net.dense(net.layer("Flatten", x)._replace(channels=512 * 7 * 7), 512)]


def squeezenet11(net: Writer, x: Tensor) -> list[Tensor]:
    sums = net.emit("Conv", x.name, net.filters(64, 3, 3, 3), net.biases(64), strides=[2, 2])
    x = net.layer("Relu", Tensor(sums, 64))
    for widths in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = net.layer("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
        for width in widths:
            squeezed = net.conv(x, width, 1)
            small, large = (net.conv(squeezed, 4 * width, size) for size in (1, 3))
            x = net.layer("Concat", small, large.name, axis=1)._replace(channels=8 * width)
    return [net.layer("GlobalAveragePool", net.conv(x, 1000, 1))]


def bert_base(net: Writer, x: Tensor) -> list[Tensor]:
    def in_heads(order: list[int]) -> str:
        split = net.emit("Reshape", net.dense(x, 768).name, [0, 0, 12, 64])
        return net.emit("Transpose", split, perm=order)

    def added(branch: str, channels: int) -> Tensor:
        total = net.emit("Add", x.name, net.dense(Tensor(branch, channels), 768).name)
        return Tensor(net.emit("LayerNormalization", total, net.biases(768), net.biases(768)), 768)

    for _ in range(12):
        scores = net.emit("MatMul", in_heads([0, 2, 1, 3]), in_heads([0, 2, 3, 1]))
        shares = net.emit("Softmax", net.emit("Mul", scores, 0.125))
        heads = net.emit("MatMul", shares, in_heads([0, 2, 1, 3]))
        by_token = net.emit("Transpose", heads, perm=[0, 2, 1, 3])
        x = added(net.emit("Reshape", by_token, [0, 0, 768]), 768)
        hidden = net.dense(x, 3072).name
        gate = net.emit("Add", net.emit("Erf", net.emit("Div", hidden, 2**0.5)), 1.0)
        x = added(net.emit("Mul", net.emit("Mul", hidden, 0.5), gate), 3072)
    return [x]


SHAPES: dict[Callable[[Writer, Tensor], list[Tensor]], tuple[int, ...]] = {
    resnet50: (3, 224, 224),
    vgg16: (3, 224, 224),
    mobilenetv2: (3, 224, 224),
    yolov3_tiny: (3, 416, 416),
    yolov3: (3, 416, 416),
    arcface: (3, 112, 112),
    squeezenet11: (3, 227, 227),
    bert_base: (128, 768),
}


def write_all() -> None:
    FOLDER.mkdir(exist_ok=True)
    for network, shape in SHAPES.items():
        for number_format in ("int8", "float16", "float32"):
            net = Writer(number_format)
            x = Tensor(net.decoded("x"), shape[0] if len(shape) == 3 else shape[-1])
            path = FOLDER / f"{network.__name__}-{number_format}.onnx"
            onnx.save(net.model(shape, network(net, x)), path)


if __name__ == "__main__":
    write_all()
