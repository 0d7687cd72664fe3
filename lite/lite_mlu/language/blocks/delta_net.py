"""Linear attention by the gated delta rule, behind a short convolution over the tokens."""

import functools
from dataclasses import dataclass

import numpy as np

from lite_mlu.language.blocks.common import Activation, Block, Context, Norm, activated
from lite_mlu.language.writer import END, Writer
from lite_mlu.network.decoder import IDS, MASK
from mlu_sim.dtypes import FLOAT32, Array
from mlu_sim.errors import Error

_LEAST_SQUARE = 1e-6  # that is added to a head's squared length


@dataclass(frozen=True)
class GatedDeltaNet(Block):
    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int
    activation: Activation

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads or self.taps < 2:
            raise Error("The heads of its linear attention do not form groups, or it has one tap.")

    def write(self, writer: Writer, name: str, x: str, context: Context) -> str:
        x = self._without_padding(writer, name, x)
        keys, values = self.key_heads * self.key_width, self.value_heads * self.value_width
        # Each head of keys has its rows together: its query, itself, its values and their gates.
        rows = np.arange(2 * (keys + values)).reshape(self.key_heads, -1)
        edges = np.cumsum([self.key_width, self.key_width, values // self.key_heads])
        *convolved, gates = (own.ravel() for own in np.hsplit(rows, edges))
        fused = context.matrix(f"{name}.in_proj_qkvz", rows.size, context.width)
        qkv = writer.linear(f"{name}.in_proj_qkv", x, fused, np.concatenate(convolved))
        qkv = self._convolved(writer, f"{name}.conv1d", qkv, 2 * keys + values, context)
        q = self._of_unit_length(writer, writer.slice(f"{name}.q", qkv, 0, keys))
        k = self._of_unit_length(writer, writer.slice(f"{name}.k", qkv, keys, 2 * keys))
        v = writer.slice(f"{name}.v", qkv, 2 * keys, END)

        shape = self.value_heads, self.key_width, self.value_width
        past, present = writer.state(f"{context.number}.recurrent", FLOAT32, shape)
        operands = q, k, v, past, *self._decay_and_beta(writer, name, x, context)
        heads = {"q_num_heads": self.key_heads, "kv_num_heads": self.key_heads}
        mixed, _ = writer.many(
            "LinearAttention",
            name,
            operands,
            [name, present],
            v_num_heads=self.value_heads,
            **heads,
        )
        mixed = writer.reshape(f"{name}.heads", mixed, 0, 0, -1, self.value_width)
        mixed = Norm(context.norm.epsilon).write(writer, f"{name}.norm", mixed, self.value_width)
        mixed = writer.reshape(f"{name}.flat", mixed, 0, 0, values)
        gate = activated(writer, name, writer.linear(f"{name}.in_proj_z", x, fused, gates), "silu")
        output = context.matrix(f"{name}.out_proj", context.width, values)
        return writer.linear(output.name, writer.op("Mul", f"{name}.gated", mixed, gate), output)

    def _without_padding(self, writer: Writer, name: str, x: str) -> str:
        first = writer.op("Neg", f"{name}.first", writer.op("Shape", f"{name}.new", IDS, start=1))
        bounds = (writer.constant(f"{name}.{key}", [n]) for key, n in (("end", END), ("axis", 1)))
        mask = writer.op("Slice", f"{name}.mask", MASK, first, *bounds)
        mask = writer.reshape(f"{name}.by_token", writer.narrowed(mask), 0, 0, 1)
        return writer.op("Mul", f"{name}.masked", x, mask)

    def _convolved(self, writer: Writer, name: str, x: str, width: int, context: Context) -> str:
        earlier = self.taps - 1
        past, present = writer.state(f"{context.number}.conv", writer.dtype, (earlier, width))
        both = writer.op("Concat", f"{name}.tokens", past, x, axis=1)
        writer.op(
            "Identity",
            f"{name}.state",
            writer.slice(f"{name}.last", both, -earlier, END, 1),
            out=present,
        )
        stored = writer.checkpoint.floats(f"{name}.weight", (width, 1, self.taps))
        terms = []
        for tap in range(self.taps):
            pick = functools.partial(_tap_of, tap=tap)
            w = writer.constant(
                f"{name}.tap{tap}", stored.derived(("tap", tap), FLOAT32, (width,), pick)
            )
            tokens = writer.slice(f"{name}.from{tap}", both, tap, tap - earlier or END, 1)
            terms.append(writer.op("Mul", f"{name}.term{tap}", writer.widened(tokens), w))
        total = writer.op("Sum", name, *terms)
        return writer.narrowed(activated(writer, name, total, self.activation))

    def _of_unit_length(self, writer: Writer, x: str) -> str:
        heads = writer.reshape(f"{x}_heads", x, 0, 0, -1, self.key_width)
        scale = writer.constant(f"{x}_scale", np.array([self.key_width**-0.5], FLOAT32))
        epsilon = _LEAST_SQUARE / self.key_width
        normal = writer.op("RMSNormalization", f"{x}_norm", heads, scale, epsilon=epsilon)
        return writer.reshape(f"{x}_flat", writer.narrowed(normal), 0, 0, -1)

    def _decay_and_beta(self, writer: Writer, name: str, x: str, context: Context) -> list[str]:
        fused = context.matrix(f"{name}.in_proj_ba", 2 * self.value_heads, context.width)
        rows = np.arange(fused.outputs).reshape(self.key_heads, 2, -1)
        b = writer.linear(f"{name}.in_proj_b", x, fused, rows[:, 0].ravel())
        a = writer.linear(f"{name}.in_proj_a", x, fused, rows[:, 1].ravel())
        bias = writer.weight(f"{name}.dt_bias", self.value_heads, dtype=FLOAT32)
        step = writer.op(
            "Softplus", f"{name}.step", writer.op("Add", f"{name}.dt", writer.widened(a), bias)
        )
        stored = writer.checkpoint.floats(f"{name}.A_log", (self.value_heads,))
        rate = stored.derived("rate", FLOAT32, stored.shape, lambda x: -np.exp(x.astype(FLOAT32)))
        decay = writer.op("Mul", f"{name}.decay", step, writer.constant(f"{name}.rate", rate))
        return [writer.narrowed(decay), writer.op("Sigmoid", f"{name}.beta", b)]


def _tap_of(weights: Array, tap: int) -> Array:
    return weights[:, 0, tap].astype(FLOAT32)
