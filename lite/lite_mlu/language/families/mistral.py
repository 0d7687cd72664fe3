"""Mistral, with a sliding window in all layers or in some."""

from lite_mlu.language.blocks import Layer
from lite_mlu.language.settings import LayerType, Settings, Size, window_of


class Mistral(Settings):
    unread = frozenset({"attention_bias", "mlp_bias"})

    num_key_value_heads: Size | None = 8
    max_position_embeddings: int = 131072
    sliding_window: Size | None = 4096
    layer_types: list[LayerType] | None = None

    def layer(self, number: int) -> Layer:
        window = self.sliding_window
        if self.layer_types:
            window = window_of(number, self.layer_types, self.num_hidden_layers, window)
        return Layer(self.attention(window=window), self.mlp())
