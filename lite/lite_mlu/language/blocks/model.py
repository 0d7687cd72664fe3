"""Layers, and the decoder that is a stack of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lite_mlu.language.blocks.common import Angles, Block, Context, Norm, Rotation
from lite_mlu.language.writer import END, Writer
from lite_mlu.network.decoder import IDS, LOGITS, POSITIONS
from mlu_sim.dtypes import FLOAT32

_HEAD = "lm_head"


class LayerNames(NamedTuple):
    """Of its two blocks, and of the norms before them and, if it has such, after them."""

    attention: str = "self_attn"
    mlp: str = "mlp"
    before_attention: str = "input_layernorm"
    before_mlp: str = "post_attention_layernorm"
    after_attention: str | None = None
    after_mlp: str | None = None


class ModelNames(NamedTuple):
    embeddings: str = "model.embed_tokens"
    layers: str = "model.layers"
    norm: str = "model.norm"
    positions: str = "model.embed_positions"


@dataclass(frozen=True)
class Layer:
    attention: Block
    mlp: Block
    names: LayerNames = field(default_factory=LayerNames)

    def write(self, writer: Writer, name: str, x: str, context: Context) -> str:
        def normed(norm: str | None, x: str) -> str:
            return context.norm.write(writer, f"{name}.{norm}", x, context.width) if norm else x

        names = self.names
        given = normed(names.before_attention, x)
        attended = self.attention.write(writer, f"{name}.{names.attention}", given, context)
        x = writer.op("Add", f"{name}.attended", x, normed(names.after_attention, attended))
        change = self.mlp.write(writer, f"{name}.{names.mlp}", normed(names.before_mlp, x), context)
        return writer.op("Add", name, x, normed(names.after_mlp, change))


@dataclass(frozen=True)
class CausalModel:
    """Its logits are those of the last token alone."""

    vocabulary: int
    width: int
    layers: tuple[Layer, ...]
    norm: Norm
    is_tied: bool  # whether one table serves as the embeddings and as the head
    names: ModelNames = field(default_factory=ModelNames)
    embedding_scale: float = 1
    learnt_positions: int | None = None  # how many have an embedding
    has_head_bias: bool = False
    cap: float | None = None  # which the logits approach softly
    is_transposed: bool = False  # whether the layers' matrices are stored as [inputs, outputs]
    restarts_after: int | None = None  # tokens; a longer text needs its cache computed afresh

    def write(self, writer: Writer) -> None:
        x = self._embedded(writer)
        angles = self._angles(writer)
        for number, layer in enumerate(self.layers):
            context = Context(number, self.width, self.norm, angles, self.is_transposed)
            x = layer.write(writer, f"{self.names.layers}.{number}", x, context)
        x = writer.slice("last_token", x, -1, END, axis=1)
        x = self.norm.write(writer, self.names.norm, x, self.width)
        table = self._table(writer, _HEAD, twin=self.names.embeddings)
        bias = writer.weight(f"{_HEAD}.bias", self.vocabulary) if self.has_head_bias else ""
        scores = writer.project(_HEAD, x, table, bias)
        if self.cap:
            shares = writer.with_number("Div", "cap.shares", writer.widened(scores), self.cap)
            scores = writer.with_number(
                "Mul", "cap", writer.op("Tanh", "cap.tanh", shares), self.cap
            )
        writer.cast(LOGITS, scores, FLOAT32)

    def _embedded(self, writer: Writer) -> str:
        name, positions = self.names.embeddings, self.names.positions
        x = writer.op("Gather", name, self._table(writer, name, twin=_HEAD), IDS)
        if self.embedding_scale != 1:
            x = writer.with_number("Mul", f"{name}.scaled", x, self.embedding_scale, writer.dtype)
        if self.learnt_positions:
            table = writer.weight(f"{positions}.weight", self.learnt_positions, self.width)
            x = writer.op(
                "Add", f"{positions}.added", x, writer.op("Gather", positions, table, POSITIONS)
            )
        return x

    def _table(self, writer: Writer, name: str, twin: str) -> str:
        tied_to = f"{twin}.weight" if self.is_tied else None
        return writer.weight(f"{name}.weight", self.vocabulary, self.width, tied_to=tied_to)

    def _angles(self, writer: Writer) -> dict[Rotation, Angles]:
        rotations = dict.fromkeys(filter(None, (layer.attention.rotation for layer in self.layers)))
        if not rotations:
            return {}
        places = writer.reshape(
            "rope.spread", writer.cast("rope.places", POSITIONS, FLOAT32), 0, 0, 1
        )

        def angles_of(name: str, rotation: Rotation) -> Angles:
            rope, width = rotation
            rates = rope.write_rates(writer, f"{name}.rates", places, width)
            angles = writer.op("Mul", f"{name}.angles", places, rates)
            waves = [writer.op(kind, f"{name}.{kind.lower()}", angles) for kind in ("Cos", "Sin")]
            if rope.gain != 1:
                waves = [
                    writer.with_number("Mul", f"{own}.scaled", own, rope.gain) for own in waves
                ]
            return Angles(*map(writer.narrowed, waves))

        return {own: angles_of(f"rope{number or ''}", own) for number, own in enumerate(rotations)}
