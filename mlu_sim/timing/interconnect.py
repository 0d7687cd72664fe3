"""What an exchange between cards costs. The compiler chooses its algorithms by the same formula."""

import math
from typing import NamedTuple

from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.isa.index import ceil_div


class Messages(NamedTuple):
    """What one card sends at once."""

    bytes_each: int
    near: int  # peers in its own server
    far: int

    @property
    def bytes(self) -> int:
        return self.bytes_each * (self.near + self.far)

    def cycles(self, chip: Chip) -> int:
        """The two levels work side by side, and each takes one latency."""
        own = chip.interconnect
        levels = (
            (self.near, own.latency_seconds, own.bytes_per_second),
            (self.far, own.network_latency_seconds, own.network_bytes_per_second),
        )
        seconds = (wait + peers * self.bytes_each / rate for peers, wait, rate in levels if peers)
        return math.ceil(max(seconds) * chip.clock_hz)


def among(cards: int, spacing: int, bytes_each: int, chip: Chip) -> Messages:
    """To all others of a group."""
    together = chip.interconnect.cards_per_server
    in_one_server = min(ceil_div(together, spacing), cards) if together else cards
    return Messages(bytes_each, near=in_one_server - 1, far=cards - in_one_server)


def messages_of(exchange: isa.Exchange, chip: Chip) -> Messages:
    size = exchange.source.size * exchange.source.dtype.itemsize
    if isinstance(exchange, isa.Collective):
        each = size // exchange.cards if exchange.scatters else size
        return among(exchange.cards, exchange.spacing, each, chip)
    together = chip.interconnect.cards_per_server
    leaves = bool(together) and exchange.to % together == 0
    return Messages(size, near=int(not leaves), far=int(leaves))
