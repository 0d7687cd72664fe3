"""Gemma 2 and 3, with a norm on both sides of each block and windows in most layers."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import PositiveFloat

from lite_mlu.language.blocks import Activation, CausalModel, Layer, LayerNames, Norm
from lite_mlu.language.registry import family
from lite_mlu.language.settings import SLIDING, LayerType, Settings, Size, sizes
from mlu_sim.errors import Error

_NAMES = LayerNames(
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)


@family("gemma2")
class Gemma2(Settings):
    """Gemma 2"""

    unread = frozenset({"sliding_window_size"})
    defaults = sizes(256000, 2304, 9216, 26, 8) | {"max_position_embeddings": 8192}

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    tie_word_embeddings: bool = True
    hidden_activation: Activation = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: Size | None = 4096
    layer_types: list[LayerType] | None = None
    attn_logit_softcapping: PositiveFloat | None = 50
    final_logit_softcapping: PositiveFloat | None = 30
    use_bidirectional_attention: Literal[False] | None = None

    def model(self) -> CausalModel:
        return replace(
            super().model(),
            norm=Norm(self.rms_norm_eps, adds_one=True),
            embedding_scale=math.sqrt(self.hidden_size),
            cap=self.final_logit_softcapping,
        )

    def layer(self, number: int) -> Layer:
        types = self.layer_types or self.every(2, SLIDING)
        return self.layer_of(number, types, cap=self.attn_logit_softcapping)

    def layer_of(self, number: int, types: list[LayerType], **features: Any) -> Layer:
        attention = self.attention(
            window=self.window_of(number, types, self.sliding_window),
            scale=self.query_pre_attn_scalar**-0.5,
            has_input_bias=self.attention_bias,
            has_output_bias=self.attention_bias,
            **features,
        )
        return Layer(attention, replace(self.mlp(), activation=self.hidden_activation), _NAMES)


@family("gemma3_text", "gemma3")
class Gemma3(Gemma2):
    """Gemma 3, without its images"""

    defaults = sizes(262208, 2304, 9216, 26, 8) | {"max_position_embeddings": 131072}

    final_logit_softcapping: PositiveFloat | None = None
    sliding_window_pattern: Size = 6
    rope_theta: PositiveFloat = 1e6
    rope_local_base_freq: PositiveFloat = 1e4

    @classmethod
    def own_keys(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(text := given.get("text_config"), dict):
            return given
        outer = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
        return text | {key: given[key] for key in outer if given.get(key) is not None}

    def layer(self, number: int) -> Layer:
        """transformers does not cap its scores, whatever attn_logit_softcapping says."""
        types = self.layer_types or self.every(self.sliding_window_pattern, SLIDING)
        kind = self.type_of(number, types)
        by_type = self.rope_parameters or {}
        keys = by_type.get(kind) or {}
        if by_type.keys() - {SLIDING, "full_attention"} or not isinstance(keys, dict):
            raise Error("In this family, rope_parameters has one table for each type of layer.")
        if kind == SLIDING:
            keys = {"rope_theta": self.rope_local_base_freq, **keys}
        else:
            keys = keys | (self.rope_scaling or {})
        return self.layer_of(number, types, norms_heads=True, rope=self.rope_from(keys))
