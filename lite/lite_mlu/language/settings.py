"""The keys of a config.json. Each is a field of its family, known to be harmless, or refused."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from lite_mlu.language.blocks import Activation, Attention, CausalModel, GatedMlp, Layer, Norm
from lite_mlu.language.rope import Rope, read_rope
from lite_mlu.language.weights.quantized import Method, read_quantization
from mlu_sim.chip import describe_invalid
from mlu_sim.errors import Error

ADVICE = "Export the model to ONNX, for example with Optimum, and load that."
Size = Annotated[int, Field(ge=1, le=1 << 24)]
T = TypeVar("T")
Count = Annotated[int, Field(ge=0, le=1 << 24)]
LayerType = Literal["full_attention", "sliding_attention"]
SLIDING: LayerType = "sliding_attention"

# transformers computes the same logits whatever these are.
_HARMLESS = frozenset(
    " ".join(
        [
            # Where the file comes from.
            "model_type transformers_version name_or_path is_llama_config transformers.js_config",
            "unsloth_version unsloth_fixed onnx_export_config",
            # How transformers runs it, and what else it returns.
            "use_cache attn_implementation cache_implementation pretraining_tp return_dict",
            "output_attentions output_hidden_states chunk_size_feed_forward torchscript",
            "use_bfloat16 tf_legacy_loss base_model_tp_plan base_model_pp_plan",
            # Training, and other heads.
            "initializer_range attention_dropout gradient_checkpointing id2label label2id",
            "output_router_logits router_aux_loss_coef router_jitter_noise aux_loss_alpha seq_aux",
            "num_nextn_predict_layers num_mtp_layers resid_pdrop embd_pdrop attn_pdrop",
            "num_labels problem_type finetuning_task task_specific_params",
            # Tokens and sampling.
            "tokenizer_class prefix max_length min_length max_sequence_length seq_length do_sample",
            "temperature top_k top_p typical_p num_beams early_stopping length_penalty",
            "repetition_penalty no_repeat_ngram_size num_return_sequences",
        ]
    ).split()
)
# These say nothing at this value, which published files spell out.
_NEUTRAL: Mapping[str, object] = {
    "rope_interleaved": False,
    "use_mrope": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "tie_encoder_decoder": False,
    "is_decoder": False,
    "pruned_heads": {},
    "partial_rotary_factor": 1,
}


class Settings(BaseModel):
    """What all families have, with the defaults of transformers."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)
    unread: ClassVar[frozenset[str]] = frozenset()  # keys of other families that this one ignores
    defaults: ClassVar[Mapping[str, Any]] = {}  # where they differ from those below
    aliases: ClassVar[Mapping[str, str]] = {}  # other names for keys

    architectures: list[str] | None = None
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Field(ge=1, le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Activation = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    is_causal: bool = True
    max_position_embeddings: int = 2048
    original_max_position_embeddings: int | None = None
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None

    def layer(self, number: int) -> Layer:
        raise NotImplementedError

    @classmethod
    def own_keys(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of the decoder, if the file describes more."""
        return given

    @classmethod
    def unknown_keys(cls, given: Mapping[str, Any]) -> list[str]:
        known = {*cls.model_fields, "torch_dtype", *cls.unread, *cls.aliases}
        given = cls.own_keys(given)
        return [key for key in given if key not in known and not _is_harmless(key, given[key])]

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        given = cls.own_keys(given)
        for key in cls.unknown_keys(given):
            raise Error(
                f"lite-mlu does not implement {key} = {json.dumps(given[key])[:60]}. "
                f"If it does not change the model, delete it. Otherwise: {ADVICE}"
            )
        keys = {cls.aliases.get(key, key): given[key] for key in given if key != "dtype"}
        if dtype := given.get("dtype") or given.get("torch_dtype"):
            keys["dtype"] = dtype
        try:
            settings = cls.model_validate({**cls.defaults, **keys})
        except ValidationError as invalid:
            raise Error(describe_invalid(invalid)) from None
        return settings

    @property
    def quantization(self) -> Method | None:
        return read_quantization(self.quantization_config) if self.quantization_config else None

    def model(self) -> CausalModel:
        return CausalModel(
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            norm=Norm(self.rms_norm_eps),
            is_tied=self.tie_word_embeddings,
        )

    def attention(self, **features: Any) -> Attention:
        usual: dict[str, Any] = {
            "heads": self.num_attention_heads,
            "shared_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_width": self.head_dim or self.hidden_size // self.num_attention_heads,
            "is_causal": self.is_causal,
            "rope": None if "rope" in features else self.rope,
        }
        return Attention(**usual | features)

    def mlp(self, hidden_width: int | None = None, **features: Any) -> GatedMlp:
        return GatedMlp(hidden_width or self.intermediate_size, self.hidden_act, **features)

    @functools.cached_property
    def rope(self) -> Rope:
        """As in transformers, the older key counts first."""
        return self.rope_from(self.rope_scaling or self.rope_parameters or {})

    def rope_from(self, keys: Mapping[str, Any]) -> Rope:
        """Only a family with the key `partial_rotary_factor` turns a part of each head."""
        part = getattr(self, "partial_rotary_factor", None)
        given = {"rope_theta": self.rope_theta, "partial_rotary_factor": part, **keys}
        if part is None and given["partial_rotary_factor"] not in (None, 1):
            raise Error(f"In this family, partial_rotary_factor has to be 1. {ADVICE}")
        length = self.max_position_embeddings
        original = self.original_max_position_embeddings
        original = original or given.get("original_max_position_embeddings") or length
        return read_rope(
            given
            | {"max_position_embeddings": length, "original_max_position_embeddings": original}
        )

    def type_of(self, number: int, layer_types: Sequence[T]) -> T:
        if len(layer_types) != self.num_hidden_layers:
            count = self.num_hidden_layers
            raise Error(f"There are {len(layer_types)} layer_types for {count} layers.")
        return layer_types[number]

    def window_of(
        self, number: int, layer_types: list[LayerType], window: int | None
    ) -> int | None:
        if self.type_of(number, layer_types) == "full_attention":
            return None
        if window is None:
            raise Error("Its layer_types have a sliding_attention, but it has no sliding_window.")
        return window

    def every(self, period: int, others: T) -> list[T | Literal["full_attention"]]:
        """The types of layers of which the last of each so many has full attention."""
        numbers = range(1, self.num_hidden_layers + 1)
        return [others if number % period else "full_attention" for number in numbers]


def sizes(vocabulary: int, width: int, hidden: int, layers: int, heads: int) -> dict[str, Any]:
    """The defaults that every family has."""
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def _is_harmless(key: str, value: object) -> bool:
    if value is None or key.startswith("_") or key.endswith("_token_id"):
        return True
    return key in _HARMLESS or (key in _NEUTRAL and value == _NEUTRAL[key])
