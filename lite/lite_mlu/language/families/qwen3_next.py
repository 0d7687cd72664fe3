"""Qwen3-Next, most of whose layers have linear attention."""

from dataclasses import replace
from typing import Any, Literal

from lite_mlu.language.blocks import (
    Attention,
    CausalModel,
    GatedDeltaNet,
    Layer,
    LayerNames,
    Mixture,
    Norm,
)
from lite_mlu.language.families.qwen3 import Qwen3Moe
from lite_mlu.language.registry import family
from lite_mlu.language.settings import Count, Size, sizes
from mlu_sim.errors import Error


@family("qwen3_next")
class Qwen3Next(Qwen3Moe):
    """Qwen3-Next"""

    defaults = sizes(151936, 2048, 5632, 48, 16)

    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 256
    partial_rotary_factor: float = 0.25
    use_sliding_window: Literal[False] = False
    num_experts: Count = 512
    num_experts_per_tok: Size = 10
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True
    full_attention_interval: Size = 4
    layer_types: list[Any] | None = None
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    def model(self) -> CausalModel:
        model = super().model()
        if not any(layer.attention.rotation for layer in model.layers):
            raise Error("lite-mlu needs at least one full_attention among the layer_types.")
        return replace(model, norm=Norm(self.rms_norm_eps, adds_one=True))

    def layer(self, number: int) -> Layer:
        types = self.layer_types or self.every(self.full_attention_interval, "linear_attention")
        if (kind := self.type_of(number, types)) == "full_attention":
            layer = super().layer(number)
            assert isinstance(layer.attention, Attention)
            return replace(layer, attention=replace(layer.attention, is_gated=True))
        if kind != "linear_attention":
            raise Error(f"lite-mlu does not implement {kind!r} among these layer_types.")
        attention = GatedDeltaNet(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_width=self.linear_key_head_dim,
            value_width=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            activation=self.hidden_act,
        )
        return Layer(attention, self.feed_forward(number), LayerNames(attention="linear_attn"))

    def mixture(self) -> Mixture:
        shared = self.mlp(self.shared_expert_intermediate_size)
        return replace(
            super().mixture(), shared=shared, shared_name="shared_expert", gates_shared=True
        )
