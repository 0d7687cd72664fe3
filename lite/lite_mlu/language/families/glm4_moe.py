"""GLM-4.5, with the experts of DeepSeek V3 behind ordinary attention."""

from lite_mlu.language.blocks import Layer
from lite_mlu.language.families.deepseek import GroupedExperts
from lite_mlu.language.registry import family
from lite_mlu.language.settings import sizes


@family("glm4_moe")
class Glm4Moe(GroupedExperts):
    """GLM-4.5"""

    defaults = sizes(151552, 4096, 10944, 46, 96) | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1,
    }

    partial_rotary_factor: float = 0.5
    use_qk_norm: bool = False

    def layer(self, number: int) -> Layer:
        attention = self.attention(has_input_bias=self.attention_bias, norms_heads=self.use_qk_norm)
        return Layer(attention, self.feed_forward(number))
