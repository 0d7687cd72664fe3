"""Qwen3, which normalizes each head of its queries and keys, and its mixtures."""

from typing import ClassVar

from lite_mlu.language.blocks import Block, Layer, Mixture, Router
from lite_mlu.language.families.qwen2 import Qwen2
from lite_mlu.language.registry import family
from lite_mlu.language.settings import Count, Size, sizes


@family("qwen3")
class Qwen3(Qwen2):
    """Qwen3"""

    head_dim: Size | None = 128
    attention_bias: bool = False

    def layer(self, number: int) -> Layer:
        attention = self.attention(
            has_input_bias=self.attention_bias,
            has_output_bias=self.attention_bias,
            norms_heads=True,
            window=self.window(number),
        )
        return Layer(attention, self.feed_forward(number))

    def feed_forward(self, number: int) -> Block:
        return self.mlp()


@family("qwen3_moe")
class Qwen3Moe(Qwen3):
    """Qwen3 MoE"""

    defaults = sizes(151936, 2048, 6144, 24, 32)
    aliases: ClassVar = {"num_local_experts": "num_experts"}

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    num_experts: Count = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def window(self, number: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def feed_forward(self, number: int) -> Block:
        is_dense = number in (self.mlp_only_layers or ()) or (number + 1) % self.decoder_sparse_step
        return self.mlp() if is_dense or not self.num_experts else self.mixture()

    def mixture(self) -> Mixture:
        least_total = 0 if self.norm_topk_prob else None
        router = Router(self.num_experts, self.num_experts_per_tok, least_total=least_total)
        return Mixture(router, self.mlp(self.moe_intermediate_size))
