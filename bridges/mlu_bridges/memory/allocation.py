"""Gives each intermediate tensor an address: in gsram while there is room, or else in DRAM."""

import enum
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlu_bridges.graph import Node
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Address, Launch, Turns
from mlu_bridges.lowering.layout import capacity
from mlu_sim.chip import Chip
from mlu_sim.isa.index import round_up
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import DRAM, GSRAM, SRAM

_ALIGNMENT = 64
_WIDE = 512  # columns


class Need(enum.IntEnum):
    """For a place in gsram."""

    SLIGHT = 0
    REREAD = 1  # each cluster reads it for itself
    COUNTED_ON = 2  # by a group, or a staged product


class Life(NamedTuple):
    owner: str
    size: int
    turns: range  # of the launches during which its bytes are taken
    need: Need = Need.SLIGHT
    idle: range = range(0)  # within those: after a carried value's last read, until its next write
    columns: int = 0  # of all the wide products whose rows it is

    @property
    def taken(self) -> list[int]:
        return [turn for turn in self.turns if turn not in self.idle]


class Scratch:
    """The tensors that pass between launches, by their owners."""

    def __init__(
        self, launches: Sequence[Launch], nodes: Mapping[Name, Node], declared: set[str]
    ) -> None:
        """The `declared` ones have a memory of their own."""
        self.elements = {str(name): node.size for name, node in nodes.items()}
        self.sizes = {str(name): node.size * node.dtype.itemsize for name, node in nodes.items()}
        self.turns: dict[str, range] = {}
        self._columns: Counter[str] = Counter()
        for launch in launches:
            if x := reread_rows(launch.kernel):
                columns = launch.kernel.axis[launch.kernel.products[0].columns]
                self._columns[launch.addresses[x].memory] += columns.size
        self._idle: dict[str, range] = {}
        touched: dict[str, int] = {}
        # What a loop touches lives through all of it.
        ends = {launch.repeats: turn + 1 for turn, launch in enumerate(launches) if launch.repeats}
        blocks: dict[Turns | None, range] = {}
        for turn, launch in enumerate(launches):
            blocks[launch.block] = range(blocks.get(launch.block, [turn])[0], turn + 1)
        for turn, launch in enumerate(launches):
            under_way = launches[turn - 1].owners if launch.overlaps else []
            for owner in {*launch.owners, *under_way} - declared:
                first = self.turns[owner].start if owner in self.turns else turn
                stop = ends.get(launch.repeats, turn + 1)
                if launch.block and first < blocks[launch.block].start:
                    stop = blocks[launch.block].stop  # the next turn needs it again
                    if owner in launch.written_owners and owner not in self._idle:
                        reads = owner in launch.read_owners
                        since = (
                            turn if reads else max(touched[owner] + 1, blocks[launch.block].start)
                        )
                        self._idle[owner] = range(since, turn)
                self.turns[owner] = range(first, stop)
                touched[owner] = turn

    def lives(self) -> list[Life]:
        def life(owner: str, turns: range) -> Life:
            columns, idle = self._columns[owner], self._idle.get(owner, range(0))
            need = Need.REREAD if columns else Need.SLIGHT
            return Life(owner, self.sizes[owner], turns, need, idle, columns)

        return [life(owner, turns) for owner, turns in self.turns.items()]


def reread_rows(kernel: ir.Kernel) -> Name | None:
    """Those of a wide product."""
    if len(kernel.products) != 1 or not isinstance(stage := kernel.products[0], ir.MatMul):
        return None
    return stage.x if kernel.axis[stage.columns].size >= _WIDE else None


class Arena:
    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.high_water = 0
        self._taken: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by turn

    def find(self, size: int, turns: Sequence[int]) -> int:
        """The start of the first gap that is large enough in all the turns."""
        start = 0
        for taken, end in sorted({block for turn in turns for block in self._taken[turn]}):
            if taken - start >= size:
                break
            start = max(start, end)
        return start

    def allocate(self, size: int, turns: Sequence[int]) -> int | None:
        start = self.find(size, turns)
        if start + size > self.capacity:
            return None
        for turn in turns:
            self._taken[turn].append((start, start + size))
        self.high_water = max(self.high_water, start + size)
        return start


@dataclass(frozen=True)
class Allocation:
    addresses: dict[str, Address]  # of each owner
    dram_bytes: int
    gsram_bytes: int


def gsram_capacity(chip: Chip) -> int:
    return (chip.sram_bytes - capacity(chip)[SRAM]) * chip.clusters


def _precedence(life: Life) -> tuple[int, int, int, int, str]:
    """Rows that meet more columns are read more often. Otherwise large ones leave fewer gaps."""
    columns = life.columns if life.need is Need.REREAD else 0
    return -life.need, -columns, -life.size, life.turns.start, life.owner


def allocate(lives: Iterable[Life], chip: Chip) -> Allocation:
    arenas = {GSRAM: Arena(gsram_capacity(chip)), DRAM: Arena(float("inf"))}
    addresses: dict[str, Address] = {}
    for life in sorted(lives, key=_precedence):
        for memory, arena in arenas.items():
            start = arena.allocate(round_up(life.size, _ALIGNMENT), life.taken)
            if start is not None:
                addresses[life.owner] = Address(memory, start)
                break
    return Allocation(addresses, arenas[DRAM].high_water, arenas[GSRAM].high_water)
