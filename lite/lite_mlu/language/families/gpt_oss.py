"""gpt-oss: experts in every layer, sinks, and a window in every other one."""

import functools
from typing import ClassVar

from lite_mlu.language.blocks import (
    Clamp,
    Layer,
    Mixture,
    Router,
)
from lite_mlu.language.registry import family
from lite_mlu.language.rope import Rope
from lite_mlu.language.settings import SLIDING, LayerType, Settings, Size, sizes

_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


@family("gpt_oss")
class GptOss(Settings):
    """gpt-oss"""

    unread = frozenset({"experts_per_token", "initial_context_length"})
    aliases: ClassVar = {"num_experts": "num_local_experts"}
    defaults = sizes(201088, 2880, 2880, 36, 64) | {
        "dtype": "bfloat16",  # as it is published, although its configuration does not say so
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
    }

    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: list[LayerType] | None = None
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7

    @functools.cached_property
    def rope(self) -> Rope:
        return self.rope_from(self.rope_scaling or self.rope_parameters or _YARN)

    def layer(self, number: int) -> Layer:
        types = self.layer_types or self.every(2, SLIDING)
        attention = self.attention(
            window=self.window_of(number, types, self.sliding_window),
            has_sinks=True,
            has_input_bias=self.attention_bias,
            has_output_bias=self.attention_bias,
        )
        router = Router(
            self.num_local_experts,
            self.num_experts_per_tok,
            least_total=0,
            name="router",
            has_bias=True,
        )
        clamp = Clamp(self.swiglu_limit, self.swiglu_alpha)
        expert = self.mlp(has_bias=True, fused="gate_up_proj", is_interleaved=True, clamp=clamp)
        return Layer(attention, Mixture(router, expert, is_one_stack=True))
