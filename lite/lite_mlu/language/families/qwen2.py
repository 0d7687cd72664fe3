"""Qwen2 and Qwen2.5, whose queries, keys and values have biases."""

from lite_mlu.language.blocks import Layer
from lite_mlu.language.registry import family
from lite_mlu.language.settings import LayerType, Settings, Size, sizes


@family("qwen2")
class Qwen2(Settings):
    """Qwen2 and 2.5"""

    unread = frozenset({"attention_bias", "mlp_bias"})
    defaults = sizes(151936, 4096, 22016, 32, 32)

    num_key_value_heads: Size | None = 32
    max_position_embeddings: int = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28  # in spite of its name, the layers before the first window
    layer_types: list[LayerType] | None = None

    def layer(self, number: int) -> Layer:
        return Layer(self.attention(has_input_bias=True, window=self.window(number)), self.mlp())

    def window(self, number: int) -> int | None:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types:
            return self.window_of(number, self.layer_types, window)
        return window if number >= self.max_window_layers else None
