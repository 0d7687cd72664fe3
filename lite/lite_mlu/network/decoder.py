"""A network that takes tokens and a growing cache, by the names that exporters have agreed on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from lite_mlu.network.ir import Input, Network, in_use
from mlu_sim.dtypes import Shape

IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
PAST, PRESENT = "past_key_values.", "present."
PAST_STATE, PRESENT_STATE = "past_state.", "present_state."  # which do not grow
# Operators that the families emit.
DECODER_ATTENTION, LATENT_ATTENTION = "lite.Attention", "lite.LatentAttention"
ROUTER, DISPATCH, COMBINE = "lite.Router", "lite.Dispatch", "lite.Combine"
EXPERT_MATMUL = "lite.ExpertMatMul"
ROUND_ROWS, WIDEN_ROWS = "lite.RoundRows", "lite.WidenRows"  # to a narrow cache and back
JOIN_CODES = "lite.Concat"  # ONNX's own does not take float8
TOKEN_AXIS = 2  # of an entry of the cache: [batch, head, token, width]


@dataclass(frozen=True)
class Decoder:
    inputs: Mapping[str, Input]
    cache: Mapping[str, str]  # for each past, its present
    states: Mapping[str, str]  # likewise, for those of a fixed size

    @staticmethod
    def of(network: Network) -> Decoder | None:
        inputs = {spec.name: spec for spec in in_use(network.inputs)}
        cache = {
            name: PRESENT + name.removeprefix(PAST) for name in inputs if name.startswith(PAST)
        }
        fixed = (name for name in inputs if name.startswith(PAST_STATE))
        states = {name: PRESENT_STATE + name.removeprefix(PAST_STATE) for name in fixed}
        known = {IDS, MASK} <= inputs.keys() - {*cache, *states} <= {IDS, MASK, POSITIONS}
        gives = {LOGITS, *cache.values(), *states.values()} <= network.outputs.keys()
        ranked = all(len(inputs[name].shape or ()) == 4 for name in cache)
        if not (cache and known and gives and ranked):
            return None
        lengths = [(inputs[name].shape or ())[TOKEN_AXIS] for name in cache]
        grows = not any(isinstance(length, int) for length in lengths)
        return Decoder(inputs, cache, states) if grows else None

    @property
    def open_size(self) -> str | None:
        """An entry of the cache whose number of heads or width the model leaves open."""
        sizes = [(name, (self.inputs[name].shape or ())[1::2]) for name in self.cache]
        sizes += [(name, (self.inputs[name].shape or (None,) * 2)[1:]) for name in self.states]
        return next((name for name, own in sizes if not all(isinstance(n, int) for n in own)), None)

    def shapes(self, batch: int, past: int, new: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {
            IDS: (batch, new),
            MASK: (batch, past + new),
            POSITIONS: (batch, new),
        }
        for name in self.cache:
            _, heads, _, width = self.inputs[name].shape or ()
            assert isinstance(heads, int) and isinstance(width, int)
            shapes[name] = (batch, heads, past, width)
        for name in self.states:
            shapes[name] = (batch, *(int(n or 0) for n in (self.inputs[name].shape or ())[1:]))
        return {name: shapes[name] for name in self.inputs}
