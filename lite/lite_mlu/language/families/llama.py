"""Llama 1 to 3, and the many models that take its form."""

from lite_mlu.language.blocks import Layer
from lite_mlu.language.registry import family
from lite_mlu.language.settings import Settings, sizes


@family("llama")
class Llama(Settings):
    """Llama 1 to 3"""

    defaults = sizes(32000, 4096, 11008, 32, 32)

    attention_bias: bool = False
    mlp_bias: bool = False

    def layer(self, number: int) -> Layer:
        biases = self.attention_bias
        attention = self.attention(has_input_bias=biases, has_output_bias=biases)
        return Layer(attention, self.mlp(has_bias=self.mlp_bias))
