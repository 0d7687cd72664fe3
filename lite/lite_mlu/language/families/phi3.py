"""Phi-3 and Phi-4, whose checkpoints join the matrices that share an input."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lite_mlu.language.blocks import CausalModel, Layer
from lite_mlu.language.registry import family
from lite_mlu.language.rope import LongRope, Rope, kind_of_rope
from lite_mlu.language.settings import Settings, Size, sizes


@family("phi3")
class Phi3(Settings):
    """Phi-3 and Phi-4"""

    unread = frozenset(
        {
            "auto_map",
            "attention_bias",
            "mlp_bias",
            "lm_head_bias",
            "full_attn_mod",
            "interpolate_factor",
        }
    )
    defaults = sizes(32064, 3072, 8192, 32, 32)

    max_position_embeddings: int = 4096
    original_max_position_embeddings: int | None = 4096
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float = 1
    sliding_window: Size | None = None

    def rope_from(self, keys: Mapping[str, Any]) -> Rope:
        """Early files have other names for longrope."""
        is_long = kind_of_rope(keys) in ("su", "yarn")
        return super().rope_from({**keys, "rope_type": "longrope"} if is_long else keys)

    def model(self) -> CausalModel:
        edge = int(self.rope.original_max_position_embeddings)
        return replace(
            super().model(), restarts_after=edge if isinstance(self.rope, LongRope) else None
        )

    def layer(self, number: int) -> Layer:
        attention = self.attention(window=self.sliding_window, fused="qkv_proj")
        return Layer(attention, self.mlp(fused="gate_up_proj"))
