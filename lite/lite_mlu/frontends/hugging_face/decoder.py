"""Llama and its kin as a network, with the inputs and outputs that Optimum's exports have.

The logits are those of the last token alone.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper

from lite_mlu.frontends.hugging_face.config import Config
from lite_mlu.frontends.hugging_face.weights import Checkpoint
from lite_mlu.network import Input, Network, SourceOp, checked
from lite_mlu.network.decoder import IDS, LOGITS, MASK, PAST, POSITIONS, PRESENT
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import FLOAT32, INT64, Array, DType

_OPSET = 23


class _Writer:
    def __init__(self, config: Config, checkpoint: Checkpoint, dtype: DType) -> None:
        self.config = config
        self.checkpoint = checkpoint
        self.dtype = dtype
        self.constants: dict[str, Constant] = {}
        self.operators: list[SourceOp] = []

    def op(
        self, kind: str, name: str, *inputs: str, also: tuple[str, ...] = (), **attributes: Any
    ) -> str:
        """Its first result has its name."""
        type_ = kind.removeprefix("lite.")
        self.operators.append(
            SourceOp(name, type_, kind, _OPSET, inputs, (name, *also), attributes)
        )
        return name

    def constant(self, name: str, value: Array) -> str:
        self.constants[name] = Constant.of(value)
        return name

    def weight(self, name: str, *shape: int) -> str:
        stored = self.checkpoint.tensor(name, shape)
        self.constants[name] = stored if stored.dtype == self.dtype else stored.as_float(self.dtype)
        return name

    def project(self, name: str, x: str, w: str, bias: str | None = None) -> str:
        product = self.op("MatMul", name, x, self.op("Transpose", f"{name}.transposed", w))
        return self.op("Add", f"{name}.add_bias", product, bias) if bias else product

    def linear(self, name: str, x: str, outputs: int, inputs: int, has_bias: bool) -> str:
        bias = self.weight(f"{name}.bias", outputs) if has_bias else None
        return self.project(name, x, self.weight(f"{name}.weight", outputs, inputs), bias)

    def norm(self, name: str, x: str, width: int) -> str:
        scale = self.weight(f"{name}.weight", width)
        return self.op("RMSNormalization", name, x, scale, epsilon=self.config.rms_norm_eps)

    def attention(self, name: str, x: str, layer: int, turns: list[str]) -> str:
        config, width = self.config, self.config.head_width
        has_bias = config.attention_bias or config.model_type == "qwen2"
        heads = {
            "q": config.num_attention_heads,
            "k": config.shared_heads,
            "v": config.shared_heads,
        }
        operands = []
        for role, count in heads.items():
            own = self.linear(f"{name}.{role}_proj", x, count * width, config.hidden_size, has_bias)
            shape = self.constant(f"{name}.{role}_shape", np.array([0, 0, count, width]))
            own = self.op("Reshape", f"{name}.{role}_heads", own, shape)
            is_normed = config.model_type == "qwen3" and role != "v"
            own = self.norm(f"{name}.{role}_norm", own, width) if is_normed else own
            operands.append(
                own if role == "v" else self.op("lite.Rotate", f"{name}.{role}_rope", own, *turns)
            )
        pasts, presents = (
            [f"{stem}{layer}.{kind}" for kind in ("key", "value")] for stem in (PAST, PRESENT)
        )
        mixed = self.op(
            "lite.CachedAttention",
            name,
            *operands,
            *pasts,
            MASK,
            also=tuple(presents),
            window=config.sliding_window,
        )
        inputs = heads["q"] * width
        return self.linear(
            f"{name}.o_proj", mixed, config.hidden_size, inputs, config.attention_bias
        )

    def feed_forward(self, name: str, x: str) -> str:
        config = self.config
        sizes = config.intermediate_size, config.hidden_size
        gate = self.linear(f"{name}.gate_proj", x, *sizes, config.mlp_bias)
        gate = self.op("Mul", f"{name}.silu", gate, self.op("Sigmoid", f"{name}.sigmoid", gate))
        up = self.linear(f"{name}.up_proj", x, *sizes, config.mlp_bias)
        hidden = self.op("Mul", f"{name}.gated", gate, up)
        return self.linear(f"{name}.down_proj", hidden, *sizes[::-1], config.mlp_bias)

    def turns(self) -> list[str]:
        """The cosines and the sines, as [batch, token, 1, 1, half a head]."""
        width = self.config.head_width
        exponents = np.arange(0, width, 2, dtype=FLOAT32) / np.float32(width)
        rates = self.constant("rope.rates", 1 / np.float32(self.config.rope_theta) ** exponents)
        places = self.op(
            "Cast", "rope.places", POSITIONS, to=helper.np_dtype_to_tensor_dtype(FLOAT32)
        )
        places = self.op(
            "Unsqueeze", "rope.spread", places, self.constant("rope.axes", np.arange(2, 5))
        )
        angles = self.op("Mul", "rope.angles", places, rates)
        return [self.op(kind, f"rope.{kind.lower()}", angles) for kind in ("Cos", "Sin")]

    def logits(self) -> str:
        config, width = self.config, self.config.hidden_size
        table = self.weight("model.embed_tokens.weight", config.vocab_size, width)
        x = self.op("Gather", "model.embed_tokens", table, IDS)
        turns = self.turns()
        for layer in range(config.num_hidden_layers):
            name = f"model.layers.{layer}"
            normed = self.norm(f"{name}.input_layernorm", x, width)
            x = self.op(
                "Add",
                f"{name}.attended",
                x,
                self.attention(f"{name}.self_attn", normed, layer, turns),
            )
            normed = self.norm(f"{name}.post_attention_layernorm", x, width)
            x = self.op("Add", name, x, self.feed_forward(f"{name}.mlp", normed))
        bounds = {"start": -1, "stop": np.iinfo(INT64).max, "axis": 1}
        x = self.op(
            "Slice",
            "last_token",
            x,
            *(self.constant(f"last.{k}", np.array([n])) for k, n in bounds.items()),
        )
        if not config.tie_word_embeddings:
            table = self.weight("lm_head.weight", config.vocab_size, width)
        scores = self.project("lm_head", self.norm("model.norm", x, width), table)
        return self.op("Cast", LOGITS, scores, to=helper.np_dtype_to_tensor_dtype(FLOAT32))


def decoder_network(
    source: str,
    config: Config,
    checkpoint: Checkpoint,
    dtype: DType,
    files: Callable[[], dict[str, bytes]],
) -> Network:
    writer = _Writer(config, checkpoint, dtype)
    entries = [
        f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")
    ]
    cache_shape = ("batch", config.shared_heads, "past", config.head_width)
    inputs = (
        Input(IDS, INT64, ("batch", "new")),
        Input(MASK, INT64, ("batch", "past + new")),
        Input(POSITIONS, INT64, ("batch", "new")),
        *(Input(PAST + entry, dtype, cache_shape) for entry in entries),
    )
    outputs = {name: name for name in (writer.logits(), *(PRESENT + entry for entry in entries))}
    operators = tuple(writer.operators)
    return checked(
        Network(source, inputs, outputs, writer.constants, operators, files, checkpoint.has_weights)
    )
