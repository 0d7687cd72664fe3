"""The tensors that are in gsram, and what a staged panel can take from them."""

from collections.abc import Sequence
from typing import NamedTuple

from mlu_bridges.memory.allocation import Life, Need, allocate, gsram_capacity
from mlu_sim.chip import Chip
from mlu_sim.isa.operands import GSRAM


class Room(NamedTuple):
    """In gsram, in bytes, in the order in which a panel takes them."""

    free: int
    slight: int  # of tensors that would only lose a trip to DRAM
    result: int  # of the launch's own, whose reader would then have to stage it too

    def evicts_result(self, size: int) -> bool:
        return size > self.free + self.slight

    def evicted_by(self, size: int) -> int:
        return self.slight * (size > self.free) + self.result * self.evicts_result(size)


class Residents:
    def __init__(self, lives: Sequence[Life], chip: Chip) -> None:
        addresses = allocate(lives, chip).addresses
        self._capacity = gsram_capacity(chip)
        self._lives = [life for life in lives if addresses[life.owner].memory == GSRAM]
        self.owners = {life.owner for life in self._lives}

    def room_at(self, turn: int) -> Room:
        present = [life for life in self._lives if turn in life.turns and turn not in life.idle]
        return Room(
            free=self._capacity - sum(life.size for life in present),
            slight=sum(life.size for life in present if life.need is Need.SLIGHT),
            result=sum(life.size for life in self._reread_results(turn)),
        )

    def make_room(self, turn: int, size: int) -> None:
        if self.room_at(turn).evicts_result(size):
            for life in self._reread_results(turn):
                self._lives.remove(life)
                self.owners.remove(life.owner)

    def _reread_results(self, turn: int) -> list[Life]:
        return [own for own in self._lives if own.need is Need.REREAD and own.turns.start == turn]
