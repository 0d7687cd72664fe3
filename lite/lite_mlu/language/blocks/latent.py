"""DeepSeek's attention, whose cache holds one compressed vector a token for all heads."""

from dataclasses import dataclass

import numpy as np

from lite_mlu.language.blocks.common import Block, Context, Norm, Rotation
from lite_mlu.language.rope import Rope
from lite_mlu.language.writer import END, Entry, Writer
from lite_mlu.network.decoder import LATENT_ATTENTION, MASK
from mlu_sim.errors import Error

_NORM = Norm(1e-6)  # whatever the model's other norms have


@dataclass(frozen=True)
class LatentAttention(Block):
    heads: int
    latent_width: int
    query_rank: int | None  # if the queries are compressed on their way too
    plain_width: int  # of a head's keys, as is the next
    rotated_width: int
    value_width: int
    rope: Rope
    is_interleaved: bool = True
    has_bias: bool = False

    @property
    def rotation(self) -> Rotation:
        return Rotation(self.rope, self.rope.turned(self.rotated_width))

    def write(self, writer: Writer, name: str, x: str, context: Context) -> str:
        def rotated(role: str, heads: str, start: int) -> str:
            part = writer.slice(f"{name}.{role}_end", heads, start, END)
            return context.rotated(
                writer, f"{name}.{role}_rope", part, self.rotation, self.is_interleaved
            )

        key_width = self.plain_width + self.rotated_width
        q = self._queries(writer, name, x, context)
        q = writer.reshape(f"{name}.q_heads", q, 0, 0, self.heads, key_width)
        q = writer.op("Transpose", f"{name}.q_by_head", q, perm=[0, 2, 1, 3])
        queries = (
            writer.slice(f"{name}.q_plain", q, 0, self.plain_width),
            rotated("q", q, self.plain_width),
        )

        cached = self.latent_width + self.rotated_width
        down = context.matrix(f"{name}.kv_a_proj_with_mqa", cached, context.width, self.has_bias)
        both = writer.reshape(
            f"{name}.kv_head", writer.linear(down.name, x, down), 0, 1, -1, cached
        )
        latent = writer.slice(f"{name}.latent", both, 0, self.latent_width)
        latent = _NORM.write(writer, f"{name}.kv_a_layernorm", latent, self.latent_width)
        new = writer.op(
            "Concat", f"{name}.kv", latent, rotated("k", both, self.latent_width), axis=3
        )
        entry = Entry(f"{context.number}.latent", 1, cached, window=None)
        cache = writer.append(f"{name}.latent_cache", entry, new)

        scale = key_width**-0.5 * self.rope.latent_gain
        ups = self._ups(writer, name, context)
        mixed = writer.op(LATENT_ATTENTION, name, *queries, cache, MASK, *ups, scale=scale)
        sizes = context.width, self.heads * self.value_width
        output = context.matrix(f"{name}.o_proj", *sizes, self.has_bias)
        return writer.linear(output.name, mixed, output)

    def _queries(self, writer: Writer, name: str, x: str, context: Context) -> str:
        outputs = self.heads * (self.plain_width + self.rotated_width)
        up = context.matrix(f"{name}.q_proj", outputs, context.width)
        if self.query_rank:
            down = context.matrix(f"{name}.q_a_proj", self.query_rank, context.width, self.has_bias)
            x = writer.linear(down.name, x, down)
            x = _NORM.write(writer, f"{name}.q_a_layernorm", x, self.query_rank)
            up = context.matrix(f"{name}.q_b_proj", outputs, self.query_rank)
        return writer.linear(up.name, x, up)

    def _ups(self, writer: Writer, name: str, context: Context) -> list[str]:
        """One matrix of the checkpoint: whole, its rows for the keys, and those for the values."""
        rows = np.arange(self.heads * (self.plain_width + self.value_width)).reshape(self.heads, -1)
        up = context.matrix(f"{name}.kv_b_proj", rows.size, self.latent_width)
        whole = writer.weights(up.name, up)
        if whole.order:
            raise Error("lite-mlu does not implement desc_act beside latent attention.")
        parts = [whole.matrix]
        for role, own in zip("kv", np.hsplit(rows, [self.plain_width]), strict=True):
            part = writer.weights(f"{up.name}.{role}", up, own.ravel(), sums_outputs=role == "k")
            parts.append(writer.reshape(f"{up.name}.{role}_by_head", part.matrix, *own.shape, -1))
        return parts
