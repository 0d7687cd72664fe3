"""Qwen3, which normalizes each head of its queries and keys."""

from lite_mlu.language.blocks import Layer
from lite_mlu.language.families.qwen2 import Qwen2
from lite_mlu.language.settings import Size


class Qwen3(Qwen2):
    head_dim: Size | None = 128
    attention_bias: bool = False

    def layer(self, number: int) -> Layer:
        attention = self.attention(
            has_input_bias=self.attention_bias,
            has_output_bias=self.attention_bias,
            norms_heads=True,
            window=self.window(number),
        )
        return Layer(attention, self.mlp())
