"""Mistral, with a sliding window in all layers or in some, and its mixture Mixtral."""

from typing import ClassVar

from pydantic import PositiveFloat

from lite_mlu.language.blocks import Layer, LayerNames, Mixture, Router
from lite_mlu.language.registry import family
from lite_mlu.language.settings import LayerType, Settings, Size, sizes


@family("mistral", "ministral")
class Mistral(Settings):
    """Mistral"""

    unread = frozenset({"attention_bias", "mlp_bias"})
    defaults = sizes(32000, 4096, 14336, 32, 32)

    num_key_value_heads: Size | None = 8
    max_position_embeddings: int = 131072
    sliding_window: Size | None = 4096
    layer_types: list[LayerType] | None = None

    def layer(self, number: int) -> Layer:
        window = self.sliding_window
        if self.layer_types:
            window = self.window_of(number, self.layer_types, window)
        return Layer(self.attention(window=window), self.mlp())


@family("mixtral")
class Mixtral(Mistral):
    """Mixtral"""

    aliases: ClassVar = {"num_experts": "num_local_experts"}

    rms_norm_eps: float = 1e-5
    rope_theta: PositiveFloat = 1e6
    sliding_window: Size | None = None
    layer_types: None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def layer(self, number: int) -> Layer:
        router = Router(self.num_local_experts, self.num_experts_per_tok, least_total=0)
        mixture = Mixture(router, self.mlp(names=("w1", "w3", "w2")))
        attention = self.attention(window=self.sliding_window)
        return Layer(attention, mixture, LayerNames(mlp="block_sparse_moe"))
