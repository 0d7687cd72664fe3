"""ERNIE 4.5 and its mixture, whose rope turns neighbours."""

import math
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import PositiveFloat

from lite_mlu.language.blocks import Block, CausalModel, Layer, Mixture, Router
from lite_mlu.language.registry import family
from lite_mlu.language.settings import Count, Settings, Size, sizes


@family("ernie4_5")
class Ernie(Settings):
    """ERNIE 4.5"""

    unread = frozenset({"auto_map"})
    defaults = sizes(103424, 1024, 3072, 18, 16) | {"num_key_value_heads": 2, "head_dim": 128}

    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: PositiveFloat = 500000.0
    tie_word_embeddings: bool = True
    use_bias: bool = False
    use_rmsnorm: Literal[True] = True

    def layer(self, number: int) -> Layer:
        biases = {"has_input_bias": self.use_bias, "has_output_bias": self.use_bias}
        return Layer(self.attention(is_interleaved=True, **biases), self.feed_forward(number))

    def feed_forward(self, number: int) -> Block:
        return self.mlp(has_bias=self.use_bias)


@family("ernie4_5_moe")
class ErnieMoe(Ernie):
    """ERNIE 4.5 MoE"""

    unread = Ernie.unread | {"moe_capacity", "moe_use_aux_free", "moe_gate"}
    defaults = sizes(103424, 2560, 12288, 28, 20) | {"num_key_value_heads": 4}
    aliases: ClassVar = {"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"}

    moe_intermediate_size: Size = 1536
    moe_k: Size = 6
    moe_num_experts: Size = 64
    moe_num_shared_experts: Count = 2
    moe_layer_start_index: int = 1
    moe_layer_end_index: int = -1
    moe_layer_interval: Size = 1
    moe_norm_min: float = 1e-12

    def model(self) -> CausalModel:
        return replace(super().model(), has_head_bias=self.use_bias)

    def feed_forward(self, number: int) -> Block:
        last = math.inf if self.moe_layer_end_index == -1 else self.moe_layer_end_index
        if (
            number + 1
        ) % self.moe_layer_interval or not self.moe_layer_start_index <= number <= last:
            return super().feed_forward(number)
        router = Router(
            self.moe_num_experts,
            self.moe_k,
            least_total=self.moe_norm_min,
            nudges="moe_statics.e_score_correction_bias",
            nudges_are_a_row=True,
        )
        width, count = self.moe_intermediate_size, self.moe_num_shared_experts
        shared = self.mlp(width * count, has_bias=self.use_bias) if count else None
        return Mixture(router, self.mlp(width), shared=shared)
