"""A network that takes tokens and a growing cache, by the names that exporters have agreed on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from lite_mlu.network.ir import Input, Network, in_use
from mlu_sim.dtypes import Shape

IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
PAST, PRESENT = "past_key_values.", "present."
DECODER_ATTENTION = "lite.Attention"  # the operator that the families emit
ROUND_ROWS, WIDEN_ROWS = "lite.RoundRows", "lite.WidenRows"  # to a narrow cache and back
JOIN_CODES = "lite.Concat"  # ONNX's own does not take float8
TOKEN_AXIS = 2  # of an entry of the cache: [batch, head, token, width]


@dataclass(frozen=True)
class Decoder:
    inputs: Mapping[str, Input]
    cache: Mapping[str, str]  # for each past, its present

    @staticmethod
    def of(network: Network) -> Decoder | None:
        inputs = {spec.name: spec for spec in in_use(network.inputs)}
        cache = {
            name: PRESENT + name.removeprefix(PAST) for name in inputs if name.startswith(PAST)
        }
        known = {IDS, MASK} <= inputs.keys() - cache.keys() <= {IDS, MASK, POSITIONS}
        gives = {LOGITS, *cache.values()} <= network.outputs.keys()
        ranked = all(len(inputs[name].shape or ()) == 4 for name in cache)
        if not (cache and known and gives and ranked):
            return None
        lengths = [(inputs[name].shape or ())[TOKEN_AXIS] for name in cache]
        grows = not any(isinstance(length, int) for length in lengths)
        return Decoder(inputs, cache) if grows else None

    @property
    def open_size(self) -> str | None:
        """An entry of the cache whose number of heads or width the model leaves open."""
        sizes = ((name, (self.inputs[name].shape or ())[1::2]) for name in self.cache)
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
        return {name: shapes[name] for name in self.inputs}
