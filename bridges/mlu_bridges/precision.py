"""The formats that the user has asked for. None stands for the model's own."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mlu_sim.formats import FORMATS, Format


@dataclass(frozen=True)
class Precision:
    default: Format | None = None
    layers: Mapping[str, Format | None] = field(default_factory=dict)
    per_channel: bool = True
    weights: Format | None = None
    is_sparse: bool = False  # whether weights are pruned to 2:4
    per_token: bool = False  # whether integers, too, find their scales at run time
    token_layers: frozenset[str] = frozenset()  # those that do so in int8 in any case
    has_weights: bool = True  # whether the constants are worth a look for 2:4

    def of(self, layer: str) -> Format | None:
        return self.layers.get(layer, self.default)

    def finds_scales(self, wanted: Format) -> bool:
        """At run time."""
        return wanted.has_scales and (self.per_token or not wanted.is_integer)

    def calibrated(self, layer: str) -> Format | None:
        """Its format, if that takes its scales from a table."""
        wanted = self.of(layer)
        return wanted if wanted and wanted.is_integer and not self.per_token else None

    def scales_each_token(self, layer: str) -> bool:
        """Whether it takes all but the range of its rows from a table."""
        return layer in self.token_layers and self.calibrated(layer) is FORMATS["int8"]

    def scaled_at_run_time(self, layer: str) -> Format | None:
        wanted = self.of(layer)
        finds = wanted and (self.finds_scales(wanted) or self.scales_each_token(layer))
        return wanted if finds else None
