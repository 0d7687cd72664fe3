"""A mixture of experts: a router picks a few for each token, and their results are summed."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lite_mlu.language.blocks.common import Block, Context
from lite_mlu.language.blocks.mlp import GatedMlp
from lite_mlu.language.weights.matrices import EACH, Matrix
from lite_mlu.language.writer import Writer
from lite_mlu.network.decoder import COMBINE, DISPATCH, EXPERT_MATMUL, ROUTER
from mlu_sim.dtypes import FLOAT32, Shape
from mlu_sim.errors import Error


class Groups(NamedTuple):
    """A token's experts come only from the best groups."""

    total: int
    chosen: int
    judged_by: int  # so many of its best experts


@dataclass(frozen=True)
class Router:
    experts: int
    per_token: int
    scoring: Literal["Softmax", "Sigmoid"] = "Softmax"
    least_total: float | None = None  # if the picks' weights are divided by their sum: its floor
    factor: float = 1
    groups: Groups | None = None
    name: str = "gate"
    has_bias: bool = False
    nudges: str | None = None  # the name of a bias that counts only for the choice
    nudges_are_a_row: bool = False

    def __post_init__(self) -> None:
        total, chosen, judged_by = self.groups or Groups(1, 1, 1)
        size, rest = divmod(self.experts, total)
        if rest or chosen > total or judged_by > size or self.per_token > chosen * size:
            raise Error(
                f"A token cannot have {self.per_token} of {self.experts} experts, "
                f"from {chosen} of {total} equal groups."
            )

    def write(self, writer: Writer, block: str, x: str, width: int) -> tuple[str, str]:
        """For each row of x, its experts and their weights."""
        name = f"{block}.{self.name}"
        logits = writer.op(ROUTER, name, x, writer.weight(f"{name}.weight", self.experts, width))
        if self.has_bias:
            bias = writer.weight(f"{name}.bias", self.experts, dtype=FLOAT32)
            logits = writer.op("Add", f"{name}.add_bias", logits, bias)
        merits = scores = writer.op(self.scoring, f"{name}.scores", logits)
        if self.nudges:
            shape: Shape = (1, self.experts) if self.nudges_are_a_row else (self.experts,)
            nudges = writer.weight(f"{block}.{self.nudges}", *shape, dtype=FLOAT32)
            merits = writer.op("Add", f"{name}.merits", scores, nudges)
        if self.groups and self.groups.chosen < self.groups.total:
            merits = self._in_best_groups(writer, f"{name}.groups", merits, self.groups)
        _, picks = _best(writer, f"{name}.picks", merits, self.per_token)
        weights = writer.op("GatherElements", f"{name}.weights", scores, picks, axis=1)
        if self.least_total is not None:
            total = _along(writer, "ReduceSum", f"{name}.total", weights)
            total = writer.with_number("Max", f"{name}.floored", total, self.least_total)
            weights = writer.op("Div", f"{name}.shares", weights, total)
        if self.factor != 1:
            weights = writer.with_number("Mul", f"{name}.scaled", weights, self.factor)
        return picks, weights

    def _in_best_groups(self, writer: Writer, name: str, merits: str, groups: Groups) -> str:
        grouped = writer.reshape(name, merits, 0, groups.total, -1)
        leaders, _ = _best(writer, f"{name}.leaders", grouped, groups.judged_by)
        totals = _along(writer, "ReduceSum", f"{name}.totals", leaders, keepdims=0)
        _, best = _best(writer, f"{name}.best", totals, groups.chosen)
        best = writer.reshape(f"{name}.across", best, 0, 1, groups.chosen)
        numbers = writer.constant(f"{name}.numbers", np.arange(groups.total)[:, None])
        hits = writer.op("Equal", f"{name}.hits", best, numbers)
        is_chosen = _along(writer, "ReduceMax", f"{name}.chosen", hits)
        lowest = writer.constant(f"{name}.lowest", np.array(-math.inf, FLOAT32))
        kept = writer.op("Where", f"{name}.kept", is_chosen, grouped, lowest)
        return writer.reshape(f"{name}.flat", kept, 0, -1)


def _best(writer: Writer, name: str, x: str, count: int) -> tuple[str, str]:
    k = writer.constant(f"{name}.k", [count])
    values, places = writer.many("TopK", name, [x, k], [f"{name}.values", name])
    return values, places


def _along(writer: Writer, kind: str, name: str, x: str, keepdims: int = 1) -> str:
    return writer.op(kind, name, x, writer.constant(f"{name}.axes", [-1]), keepdims=keepdims)


@dataclass(frozen=True)
class Mixture(Block):
    router: Router
    expert: GatedMlp
    is_one_stack: bool = False  # whether a matrix of all experts is one tensor [E, inputs, outputs]
    shared: GatedMlp | None = None  # that every token meets
    shared_name: str = "shared_experts"
    gates_shared: bool = False

    def write(self, writer: Writer, name: str, x: str, context: Context) -> str:
        router, stack = self.router, f"{name}.experts"
        tokens = writer.reshape(f"{name}.tokens", x, -1, context.width)
        picks, weights = router.write(writer, name, tokens, context.width)
        results = [f"{stack}.{role}" for role in ("rows", "of_rows", "places")]
        rows, experts, places = writer.many(
            DISPATCH, f"{name}.dispatch", [tokens, picks], results, experts=router.experts
        )

        def linear(layer: str, x: str, matrix: Matrix, part: ArrayLike | None) -> str:
            stored = matrix.name.replace(stack, stack if self.is_one_stack else f"{stack}.{EACH}")
            matrix = replace(
                matrix, name=stored, experts=router.experts, is_transposed=self.is_one_stack
            )
            w, bias, order = writer.weights(layer, matrix, part)
            if order:
                order = writer.op("Gather", f"{layer}.orders", order, experts)
                x = writer.op("GatherElements", f"{layer}.in_order", x, order, axis=1)
            return writer.op(EXPERT_MATMUL, layer, x, w, experts, bias, per_token=router.per_token)

        rows = self.expert.write_with(linear, writer, stack, rows, context)
        mixed = writer.op(COMBINE, f"{name}.combine", rows, places, weights)
        mixed = writer.op(
            "Reshape", f"{name}.by_item", mixed, writer.op("Shape", f"{name}.shape", x)
        )
        if self.shared is None:
            return mixed
        shared = self.shared.write(writer, f"{name}.{self.shared_name}", x, context)
        if self.gates_shared:
            gate = f"{name}.{self.shared_name}_gate"
            logit = writer.op(ROUTER, gate, x, writer.weight(f"{gate}.weight", 1, context.width))
            share = writer.narrowed(writer.op("Sigmoid", f"{gate}.sigmoid", logit))
            shared = writer.op("Mul", f"{gate}.gated", shared, share)
        return writer.op("Add", f"{name}.with_shared", mixed, shared)
