"""The blocks that work on each token by itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from numpy.typing import ArrayLike

from lite_mlu.language.blocks.common import Activation, Block, Context, activated
from lite_mlu.language.weights.matrices import Matrix
from lite_mlu.language.writer import Writer

# From a layer's name, its input, its matrix and perhaps some rows of that, to its result.
Linear: TypeAlias = Callable[[str, str, Matrix, ArrayLike | None], str]


@dataclass(frozen=True)
class Mlp(Block):
    hidden_width: int
    activation: Activation
    names: tuple[str, str] = "c_fc", "c_proj"

    def write(self, writer: Writer, name: str, x: str, context: Context) -> str:
        up = context.matrix(f"{name}.{self.names[0]}", self.hidden_width, context.width, True)
        down = context.matrix(f"{name}.{self.names[1]}", context.width, self.hidden_width, True)
        hidden = activated(writer, name, writer.linear(up.name, x, up), self.activation)
        return writer.linear(down.name, hidden, down)


class Clamp(NamedTuple):
    """gpt-oss limits both factors, steepens the gate's sigmoid, and adds 1 to the other."""

    limit: float
    steepness: float


@dataclass(frozen=True)
class GatedMlp(Block):
    hidden_width: int
    activation: Activation = "silu"
    has_bias: bool = False
    names: tuple[str, str, str] = "gate_proj", "up_proj", "down_proj"
    fused: str | None = None  # the name of one matrix for the first two
    is_interleaved: bool = False  # whether their rows alternate in that
    clamp: Clamp | None = None

    def write(self, writer: Writer, name: str, x: str, context: Context) -> str:
        return self.write_with(writer.linear, writer, name, x, context)

    def write_with(
        self, linear: Linear, writer: Writer, name: str, x: str, context: Context
    ) -> str:
        width = self.hidden_width

        def projected(half: int) -> str:
            stored, outputs, rows = self.names[half], width, None
            if self.fused:
                stored, outputs = self.fused, 2 * width
                rows = (
                    range(outputs)[half::2]
                    if self.is_interleaved
                    else range(half * width, (half + 1) * width)
                )
            matrix = context.matrix(f"{name}.{stored}", outputs, context.width, self.has_bias)
            return linear(f"{name}.{self.names[half]}", x, matrix, rows)

        def with_number(kind: str, role: str, x: str, number: float) -> str:
            return writer.with_number(kind, f"{name}.{role}", x, number, writer.dtype)

        if self.clamp:
            limit, steepness = self.clamp
            gate = with_number("Min", "gate_limit", projected(0), limit)
            share = writer.op(
                "Sigmoid", f"{name}.sigmoid", with_number("Mul", "steep", gate, steepness)
            )
            gate = writer.op("Mul", f"{name}.silu", gate, share)
            up = with_number(
                "Max", "up_floor", with_number("Min", "up_limit", projected(1), limit), -limit
            )
            up = with_number("Add", "up_shift", up, 1)
        else:
            gate = activated(writer, name, projected(0), self.activation)
            up = projected(1)
        down = context.matrix(f"{name}.{self.names[2]}", context.width, width, self.has_bias)
        return linear(down.name, writer.op("Mul", f"{name}.gated", gate, up), down, None)
