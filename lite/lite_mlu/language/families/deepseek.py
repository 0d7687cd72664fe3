"""DeepSeek V2 and V3, with latent attention and shared experts. Kimi K2 is a V3."""

from typing import Any, ClassVar, Literal

from lite_mlu.language.blocks import Block, Groups, LatentAttention, Layer, Mixture, Router
from lite_mlu.language.registry import family
from lite_mlu.language.settings import Count, Settings, Size, sizes
from mlu_sim.errors import Error


class GroupedExperts(Settings):
    """The experts of V3, which others have taken over."""

    aliases: ClassVar = {"num_local_experts": "n_routed_experts", "num_experts": "n_routed_experts"}
    unread = frozenset({"auto_map", "ep_size"})

    attention_bias: bool = False
    first_k_dense_replace: Count = 3
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    n_group: Size | None = 8
    topk_group: Size | None = 4
    routed_scaling_factor: float = 2.5
    norm_topk_prob: bool | None = True
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"

    def feed_forward(self, number: int, **features: Any) -> Block:
        if number < self.first_k_dense_replace:
            return self.mlp(**features)
        width = self.moe_intermediate_size
        shared = (
            self.mlp(width * self.n_shared_experts, **features) if self.n_shared_experts else None
        )
        return Mixture(self.router(), self.mlp(width), shared=shared)

    def router(self) -> Router:
        self.expect_routing("sigmoid", "noaux_tc")
        return Router(
            self.n_routed_experts,
            self.num_experts_per_tok,
            "Sigmoid",
            least_total=1e-20 if self.norm_topk_prob else None,
            factor=self.routed_scaling_factor,
            groups=Groups(self.n_group or 1, self.topk_group or 1, judged_by=2),
            nudges="gate.e_score_correction_bias",
        )

    def expect_routing(self, scoring: str, *methods: str) -> None:
        if self.scoring_func != scoring or self.topk_method not in methods:
            raise Error(
                f"In this family, scoring_func is {scoring} and topk_method {' or '.join(methods)}."
            )


@family("deepseek_v3", "kimi_k2")
class DeepseekV3(GroupedExperts):
    """DeepSeek V3 and R1, and Kimi K2"""

    unread = GroupedExperts.unread | {"qk_head_dim"}
    defaults = sizes(129280, 7168, 18432, 61, 128) | {"max_position_embeddings": 4096}

    is_causal: Literal[True] = True
    kv_lora_rank: Size = 512
    q_lora_rank: Size | None = 1536
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True

    def layer(self, number: int) -> Layer:
        return Layer(self.latent_attention(), self.feed_forward(number))

    def latent_attention(self) -> LatentAttention:
        return LatentAttention(
            heads=self.num_attention_heads,
            latent_width=self.kv_lora_rank,
            query_rank=self.q_lora_rank,
            plain_width=self.qk_nope_head_dim,
            rotated_width=self.qk_rope_head_dim,
            value_width=self.v_head_dim,
            rope=self.rope,
            is_interleaved=self.rope_interleave,
            has_bias=self.attention_bias,
        )


@family("deepseek_v2")
class DeepseekV2(DeepseekV3):
    """DeepSeek V2"""

    defaults = sizes(102400, 4096, 11008, 32, 32) | {
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 1407,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": None,
        "routed_scaling_factor": 1,
        "scoring_func": "softmax",
        "topk_method": "greedy",
    }

    rope_interleave: Literal[True] = True
    mlp_bias: bool = False

    def layer(self, number: int) -> Layer:
        return Layer(self.latent_attention(), self.feed_forward(number, has_bias=self.mlp_bias))

    def router(self) -> Router:
        """transformers takes no notice of norm_topk_prob here."""
        self.expect_routing("softmax", "greedy", "group_limited_greedy")
        groups = Groups(self.n_group or 1, self.topk_group or 1, judged_by=1)
        return Router(
            self.n_routed_experts,
            self.num_experts_per_tok,
            factor=self.routed_scaling_factor,
            groups=None if self.topk_method == "greedy" else groups,
        )
