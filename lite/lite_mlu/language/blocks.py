"""The parts of which families put a decoder together. Their names are those of the checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from lite_mlu.language.rope import Rope
from lite_mlu.language.writer import Entry, Writer
from lite_mlu.network.decoder import DECODER_ATTENTION, IDS, LOGITS, MASK, POSITIONS
from mlu_sim.dtypes import INT64
from mlu_sim.errors import Error

_EMBEDDINGS = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class Angles(NamedTuple):
    """The names of two tensors [batch, token, half a head]."""

    cos: str
    sin: str


class Shared(NamedTuple):
    """What all layers have in common."""

    width: int
    epsilon: float
    angles: Mapping[tuple[Rope, int], Angles]  # by the rope and the width of a head


@dataclass(frozen=True)
class Attention:
    heads: int
    shared_heads: int  # of the keys and the values
    head_width: int
    rope: Rope
    is_causal: bool = True
    window: int | None = None  # how many tokens a query sees, its own included
    has_input_bias: bool = False
    has_output_bias: bool = False
    norms_heads: bool = False  # those of the queries and the keys

    def __post_init__(self) -> None:
        if self.heads % self.shared_heads or self.head_width % 2 or not self.head_width:
            raise Error("The heads do not form groups, or their width is not even.")
        if self.window and not self.is_causal:
            raise Error("lite-mlu does not implement is_causal = false beside a sliding_window.")

    def write(self, writer: Writer, name: str, x: str, number: int, shared: Shared) -> str:
        def in_heads(role: str, count: int) -> str:
            sizes = count * self.head_width, shared.width
            flat = writer.linear(f"{name}.{role}_proj", x, *sizes, self.has_input_bias)
            shape = writer.constant(f"{name}.{role}_shape", [0, 0, count, self.head_width])
            heads = writer.op("Reshape", f"{name}.{role}_heads", flat, shape)
            if self.norms_heads and role != "v":
                heads = writer.norm(f"{name}.{role}_norm", heads, self.head_width, shared.epsilon)
            return writer.op("Transpose", f"{name}.{role}_by_head", heads, perm=[0, 2, 1, 3])

        def rotated(role: str, count: int) -> str:
            angles = shared.angles[self.rope, self.head_width]
            return writer.op(
                "RotaryEmbedding", f"{name}.{role}_rope", in_heads(role, count), *angles
            )

        def cached(role: str, new: str) -> str:
            entry = Entry(f"{number}.{role}", self.shared_heads, self.head_width, self.window)
            return writer.append(f"{name}.{role}_cache", entry, new)

        q = rotated("q", self.heads)
        k = cached("key", rotated("k", self.shared_heads))
        v = cached("value", in_heads("v", self.shared_heads))
        mixed = writer.op(
            DECODER_ATTENTION, name, q, k, v, MASK, window=self.window, is_causal=self.is_causal
        )
        sizes = shared.width, self.heads * self.head_width
        return writer.linear(f"{name}.o_proj", mixed, *sizes, self.has_output_bias)


@dataclass(frozen=True)
class GatedMlp:
    hidden_width: int
    has_bias: bool = False

    def write(self, writer: Writer, name: str, x: str, shared: Shared) -> str:
        sizes = self.hidden_width, shared.width
        gate = writer.linear(f"{name}.gate_proj", x, *sizes, self.has_bias)
        gate = writer.op("Mul", f"{name}.silu", gate, writer.op("Sigmoid", f"{name}.sigmoid", gate))
        up = writer.linear(f"{name}.up_proj", x, *sizes, self.has_bias)
        hidden = writer.op("Mul", f"{name}.gated", gate, up)
        return writer.linear(f"{name}.down_proj", hidden, *sizes[::-1], self.has_bias)


@dataclass(frozen=True)
class Layer:
    attention: Attention
    mlp: GatedMlp

    def write(self, writer: Writer, x: str, number: int, shared: Shared) -> str:
        name = f"model.layers.{number}"
        normed = writer.norm(f"{name}.input_layernorm", x, shared.width, shared.epsilon)
        attended = self.attention.write(writer, f"{name}.self_attn", normed, number, shared)
        x = writer.op("Add", f"{name}.attended", x, attended)
        normed = writer.norm(f"{name}.post_attention_layernorm", x, shared.width, shared.epsilon)
        return writer.op("Add", name, x, self.mlp.write(writer, f"{name}.mlp", normed, shared))


@dataclass(frozen=True)
class CausalModel:
    """Its logits are those of the last token alone."""

    vocabulary: int
    width: int
    layers: tuple[Layer, ...]
    epsilon: float
    is_tied: bool  # whether one table serves as the embeddings and as the head

    def write(self, writer: Writer) -> None:
        table = self._table(writer, _EMBEDDINGS, twin=_HEAD)
        x = writer.op("Gather", "model.embed_tokens", table, IDS)
        shared = Shared(self.width, self.epsilon, self._angles(writer))
        for number, layer in enumerate(self.layers):
            x = layer.write(writer, x, number, shared)
        bounds = {"start": -1, "stop": np.iinfo(INT64).max, "axis": 1}
        last = (writer.constant(f"last.{name}", [value]) for name, value in bounds.items())
        x = writer.op("Slice", "last_token", x, *last)
        x = writer.norm("model.norm", x, self.width, self.epsilon)
        scores = writer.project("lm_head", x, self._table(writer, _HEAD, twin=_EMBEDDINGS))
        writer.op("Cast", LOGITS, scores, to=TensorProto.FLOAT)

    def _table(self, writer: Writer, name: str, twin: str) -> str:
        tied_to = twin if self.is_tied else None
        return writer.weight(name, self.vocabulary, self.width, tied_to=tied_to)

    def _angles(self, writer: Writer) -> dict[tuple[Rope, int], Angles]:
        places = writer.op("Cast", "rope.places", POSITIONS, to=TensorProto.FLOAT)
        places = writer.op("Unsqueeze", "rope.spread", places, writer.constant("rope.axes", [2]))
        found: dict[tuple[Rope, int], Angles] = {}
        for layer in self.layers:
            rope, width = layer.attention.rope, layer.attention.head_width
            if (rope, width) not in found:
                name = f"rope{len(found) or ''}"
                rates = writer.constant(f"{name}.rates", rope.rates(width))
                angles = writer.op("Mul", f"{name}.angles", places, rates)
                cos = writer.narrowed(writer.op("Cos", f"{name}.cos", angles))
                sin = writer.narrowed(writer.op("Sin", f"{name}.sin", angles))
                found[rope, width] = Angles(cos, sin)
        return found
