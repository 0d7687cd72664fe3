"""What all blocks share: norms, activations, and the place of a block in its model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from lite_mlu.language.rope import Rope
from lite_mlu.language.weights.matrices import Matrix
from lite_mlu.language.writer import Writer
from mlu_sim.dtypes import FLOAT32

Activation: TypeAlias = Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu"]


def activated(writer: Writer, name: str, x: str, kind: Activation) -> str:
    if kind in ("silu", "swish"):
        return writer.op("Mul", f"{name}.silu", x, writer.op("Sigmoid", f"{name}.sigmoid", x))
    if kind == "relu":
        return writer.op("Relu", f"{name}.relu", x)
    return writer.op("Gelu", f"{name}.gelu", x, approximate="none" if kind == "gelu" else "tanh")


@dataclass(frozen=True)
class Norm:
    """By the root mean square, unless it `centres` its input and has a bias."""

    epsilon: float
    adds_one: bool = False  # to its weights
    centres: bool = False

    def write(self, writer: Writer, name: str, x: str, width: int) -> str:
        if self.adds_one:
            stored = writer.checkpoint.floats(f"{name}.weight", (width,))
            plus_one = stored.derived(
                "plus one", FLOAT32, (width,), lambda w: w.astype(FLOAT32) + 1
            )
            scale = writer.constant(f"{name}.scale", plus_one)
            return writer.narrowed(
                writer.op("RMSNormalization", name, x, scale, epsilon=self.epsilon)
            )
        scale = writer.weight(f"{name}.weight", width)
        if self.centres:
            bias = writer.weight(f"{name}.bias", width)
            return writer.op("LayerNormalization", name, x, scale, bias, epsilon=self.epsilon)
        return writer.op("RMSNormalization", name, x, scale, epsilon=self.epsilon)


class Rotation(NamedTuple):
    rope: Rope
    width: int  # of the part of a head that turns


class Angles(NamedTuple):
    """The names of two tensors [batch, token, pair]."""

    cos: str
    sin: str


class Context(NamedTuple):
    """What a block has to know of its layer and its model."""

    number: int
    width: int
    norm: Norm
    angles: Mapping[Rotation, Angles]
    is_transposed: bool  # whether the checkpoint has its matrices as [inputs, outputs]

    def matrix(self, name: str, outputs: int, inputs: int, has_bias: bool = False) -> Matrix:
        return Matrix(name, outputs, inputs, has_bias, is_transposed=self.is_transposed)

    def rotated(self, writer: Writer, name: str, x: str, by: Rotation, interleaved: bool) -> str:
        """x is [batch, head, token, width]."""
        settings = {"interleaved": int(interleaved), "rotary_embedding_dim": by.width}
        return writer.many("RotaryEmbedding", name, [x, *self.angles[by]], [name], **settings)[0]


class Block:
    """Half a layer: from x[batch, token, width] to what is added to it."""

    @property
    def rotation(self) -> Rotation | None:
        """The angles that it needs, which are computed once for all layers."""
        return None

    def write(self, writer: Writer, name: str, x: str, context: Context) -> str:
        raise NotImplementedError
