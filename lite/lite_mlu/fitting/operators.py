"""Single operators that were timed on a card, as programs of ours."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lite_mlu.language.generation.estimate import estimate_step
from lite_mlu.loading import from_network, load
from lite_mlu.network import Input, Network, SourceOp
from lite_mlu.network.options import Options
from lite_mlu.reports.report import Report
from mlu_bridges.graph.constants import Constant
from mlu_bridges.sharding.algorithms import Step, fastest_all_reduce
from mlu_bridges.sharding.parallelism import Parallelism
from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.dtypes import BFLOAT16, FLOAT16, FLOAT32, zeros
from mlu_sim.isa.operands import DRAM, View
from mlu_sim.isa.program import Kernel, Program
from mlu_sim.timing import measure
from mlu_sim.timing.profile import KernelTiming
from mlu_sim.verifier import verify

# The options of `load` for each name of a type.
TYPES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("bfloat16", "float16", "float32")},
    **{name: {"precision": "float8"} for name in ("float8", "fp8", "fp8_block")},
    "int8": {"precision": "int8", "per_token": True},
    "int8_weights": {"weights": "int8"},
    "int4_weights": {"weights": "int4"},
}
_OPSET = 23
_LAYER = "model.layers.0"


class Compiled(NamedTuple):
    report: Report
    counts: Callable[[KernelTiming], bool] | None = None  # if only some kernels were timed


@dataclass(frozen=True)
class Product:
    dtype: str
    m: int
    n: int
    k: int

    def compiled(self, chip: Chip) -> Compiled:
        floats = {"float16": FLOAT16, "float32": FLOAT32}.get(self.dtype, BFLOAT16)
        weights = {"w": Constant.stored(zeros(floats, (self.k, self.n)))}
        op = SourceOp("product", "MatMul", "MatMul", _OPSET, ("x", "w"), ("y",), {})
        x = Input("x", floats, (self.m, self.k))
        network = Network("a product", (x,), {"y": "y"}, weights, (op,), dict, has_weights=False)
        return Compiled(from_network(network, Options(chip=chip, **TYPES[self.dtype])).estimate())


def _step_of_one_layer(
    chip: Chip, config: dict[str, Any], options: dict[str, Any], *sizes: int
) -> Report:
    small = {"num_hidden_layers": 1, "vocab_size": 64, "intermediate_size": 64, "dtype": "bfloat16"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(small | config))
        return estimate_step(load(folder, chip, **options), *sizes)


@dataclass(frozen=True)
class Attention:
    cache_dtype: str
    heads: int
    kv_heads: int
    head_dim: int
    batch: int
    tokens: int
    new_tokens: int

    def compiled(self, chip: Chip) -> Compiled:
        heads = {"num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads}
        config = {"model_type": "llama", "hidden_size": self.heads, "head_dim": self.head_dim}
        options = {"cache": TYPES[self.cache_dtype].get("precision")}
        sizes = self.tokens, self.new_tokens, self.batch
        report = _step_of_one_layer(chip, config | heads, options, *sizes)
        return Compiled(report, lambda kernel: kernel.layer == f"{_LAYER}.self_attn")


@dataclass(frozen=True)
class Experts:
    """Without the router's product, and without the sum over the cards."""

    dtype: str
    hidden: int
    expert_width: int
    experts: int
    top_k: int
    tp: int
    ep: int
    tokens: int

    def compiled(self, chip: Chip) -> Compiled:
        cards = self.tp * self.ep
        config = {"model_type": "qwen3_moe", "hidden_size": self.hidden, "head_dim": 16}
        config |= {"num_attention_heads": cards, "num_key_value_heads": cards}
        config |= {"num_experts": self.experts, "num_experts_per_tok": self.top_k}
        config |= {"moe_intermediate_size": self.expert_width}
        options = TYPES[self.dtype] | {"tensor_parallel": cards, "expert_parallel": self.ep > 1}

        def counts(kernel: KernelTiming) -> bool:
            is_own = kernel.layer.startswith(f"{_LAYER}.mlp.") and "Router" not in kernel.ops
            return is_own and not kernel.usage.interconnect_bytes

        return Compiled(_step_of_one_layer(chip, config, options, self.tokens, self.tokens), counts)


@dataclass(frozen=True)
class Collective:
    op: isa.Pattern
    cards: int
    bytes: int  # of the larger of a card's source and its result

    def compiled(self, chip: Chip) -> Compiled:
        part = max(self.bytes // BFLOAT16.itemsize // self.cards, 1)
        size = part * self.cards
        steps = [Step(self.op, self.cards, 1, part if self.op == "reduce_scatter" else size)]
        if self.op == "all_reduce":
            steps = fastest_all_reduce(size, BFLOAT16.itemsize, self.cards, chip).steps
        sizes = [part if self.op == "all_gather" else size, *(step.size for step in steps)]
        room = size * BFLOAT16.itemsize
        views = [View(DRAM, at * room, BFLOAT16, (own,), (1,)) for at, own in enumerate(sizes)]
        exchanges = (
            isa.Collective(out, source, step.pattern, step.cards, step.spacing)
            for step, source, out in zip(steps, views, views[1:], strict=False)
        )
        kernel = Kernel(self.op, (), 1, (isa.Barrier("exchange"), *exchanges))
        program = Program(chip, (), (), (), len(views) * room, 0, (kernel,), cards=self.cards)
        timing = measure(verify(program))
        return Compiled(Report(chip, [timing], parallelism=Parallelism(self.cards)))
