"""GPT-2, with learnt positions, layer norms and a bias on everything."""

from dataclasses import replace
from typing import ClassVar

from lite_mlu.language.blocks import (
    Activation,
    CausalModel,
    Layer,
    LayerNames,
    Mlp,
    ModelNames,
    Norm,
)
from lite_mlu.language.registry import family
from lite_mlu.language.settings import Settings, Size, sizes

_NAMES = LayerNames(attention="attn", before_attention="ln_1", before_mlp="ln_2")
_SUMMARY = "type", "use_proj", "activation", "proj_to_labels", "first_dropout"


@family("gpt2")
class Gpt2(Settings):
    """GPT-2"""

    unread = frozenset(
        {
            "n_ctx",
            "n_special",
            "predict_special_tokens",
            "reorder_and_upcast_attn",
            *(f"summary_{key}" for key in _SUMMARY),
        }
    )
    defaults = sizes(50257, 768, 3072, 12, 12) | {"max_position_embeddings": 1024}
    aliases: ClassVar = {
        "n_embd": "hidden_size",
        "n_positions": "max_position_embeddings",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
    }

    tie_word_embeddings: bool = True
    n_inner: Size | None = None
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    def model(self) -> CausalModel:
        return replace(
            super().model(),
            norm=Norm(self.layer_norm_epsilon, centres=True),
            names=ModelNames(embeddings="wte", layers="h", norm="ln_f", positions="wpe"),
            learnt_positions=self.max_position_embeddings,
            is_transposed=True,
        )

    def layer(self, number: int) -> Layer:
        width = self.hidden_size // self.num_attention_heads
        scale = max(width, 1) ** -0.5 if self.scale_attn_weights else 1
        attention = self.attention(
            shared_heads=self.num_attention_heads,
            head_width=width,
            rope=None,
            scale=scale / (number + 1 if self.scale_attn_by_inverse_layer_idx else 1),
            has_input_bias=True,
            has_output_bias=True,
            fused="c_attn",
            output="c_proj",
        )
        mlp = Mlp(self.n_inner or 4 * self.hidden_size, self.activation_function)
        return Layer(attention, mlp, _NAMES)
