"""Attention with a cache of keys and values, whose heads may serve several of the queries'."""

from dataclasses import dataclass

import numpy as np

from lite_mlu.language.blocks.common import Block, Context, Rotation
from lite_mlu.language.rope import Rope
from lite_mlu.language.writer import Entry, Writer
from lite_mlu.network.decoder import DECODER_ATTENTION, MASK
from mlu_sim.errors import Error


@dataclass(frozen=True)
class Attention(Block):
    heads: int
    shared_heads: int  # of the keys and the values
    head_width: int
    rope: Rope | None
    is_interleaved: bool = False  # whether the pairs that turn are neighbours
    is_causal: bool = True
    window: int | None = None  # how many tokens a query sees, its own included
    scale: float | None = None  # of the scores, if not by the root of a head's width
    cap: float | None = None  # which the scores approach softly
    has_sinks: bool = False
    has_input_bias: bool = False
    has_output_bias: bool = False
    norms_heads: bool = False  # those of the queries and the keys
    is_gated: bool = False  # by weights that lie behind each head of the queries'
    fused: str | None = None  # the name of one matrix for the queries, keys and values
    output: str = "o_proj"

    def __post_init__(self) -> None:
        if self.heads % self.shared_heads or not self.head_width:
            raise Error("The heads do not form groups, or have no width.")
        if self.window and not self.is_causal:
            raise Error("lite-mlu does not implement is_causal = false beside a sliding_window.")

    @property
    def rotation(self) -> Rotation | None:
        return Rotation(self.rope, self.rope.turned(self.head_width)) if self.rope else None

    def write(self, writer: Writer, name: str, x: str, context: Context) -> str:
        def in_heads(role: str, count: int) -> str:
            flat = self._projected(writer, name, x, role, context)
            heads = writer.reshape(f"{name}.{role}_heads", flat, 0, 0, count, self.head_width)
            if self.norms_heads and role != "v":
                heads = context.norm.write(writer, f"{name}.{role}_norm", heads, self.head_width)
            heads = writer.op("Transpose", f"{name}.{role}_by_head", heads, perm=[0, 2, 1, 3])
            if role == "v" or self.rotation is None:
                return heads
            return context.rotated(
                writer, f"{name}.{role}_rope", heads, self.rotation, self.is_interleaved
            )

        def cached(role: str, new: str) -> str:
            entry = Entry(
                f"{context.number}.{role}", self.shared_heads, self.head_width, self.window
            )
            return writer.append(f"{name}.{role}_cache", entry, new)

        q = in_heads("q", self.heads)
        k = cached("key", in_heads("k", self.shared_heads))
        v = cached("value", in_heads("v", self.shared_heads))
        sinks = [writer.weight(f"{name}.sinks", self.heads)] if self.has_sinks else []
        settings = {key: vars(self)[key] for key in ("window", "is_causal", "scale", "cap")}
        mixed = writer.op(DECODER_ATTENTION, name, q, k, v, MASK, *sinks, **settings)
        if self.is_gated:
            gate = self._projected(writer, name, x, "gate", context)
            mixed = writer.op(
                "Mul", f"{name}.gated", mixed, writer.op("Sigmoid", f"{name}.sigmoid", gate)
            )
        sizes = context.width, self.heads * self.head_width
        output = context.matrix(f"{name}.{self.output}", *sizes, self.has_output_bias)
        return writer.linear(output.name, mixed, output)

    def _projected(self, writer: Writer, name: str, x: str, role: str, context: Context) -> str:
        queries, keys = self.heads * self.head_width, self.shared_heads * self.head_width
        stored, outputs, rows = f"{role}_proj", queries if role == "q" else keys, None
        if self.fused:
            first = {"q": 0, "k": queries, "v": queries + keys}[role]
            stored, outputs, rows = self.fused, queries + 2 * keys, first + np.arange(outputs)
        elif self.is_gated and role in ("q", "gate"):
            halves = np.arange(2 * queries).reshape(self.heads, 2, -1)
            stored, outputs, rows = "q_proj", 2 * queries, halves[:, int(role == "gate")].ravel()
        matrix = context.matrix(f"{name}.{stored}", outputs, context.width, self.has_input_bias)
        return writer.linear(f"{name}.{role}_proj", x, matrix, rows)
