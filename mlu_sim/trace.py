"""A kernel's loops as arrays, so that one numpy call covers every iteration on every core."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mlu_sim import limits
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.isa import QUEUES, Barrier, Instruction, Signal, Sync, Wait, Work, queue_of
from mlu_sim.isa.index import CORE, Index, Ints, evaluate, greatest, least, round_up
from mlu_sim.isa.operands import Tile
from mlu_sim.isa.program import Kernel, Let, Loop, Statement, instructions_in

# What a step waits for, where that is not the step of a signal.
NOTHING = -1
EARLIER_KERNELS = -2
_INDEX_LIMIT = 1 << 40


@dataclass(eq=False)
class Scope:
    """The body of a loop. An instance is one iteration of it on one core."""

    parent: Scope | None
    active: Array  # by loop, innermost first, then by core: whether the instance exists
    variables: dict[str, Ints]
    length: int = 0  # steps in one iteration
    start: int = 0  # the loop's first step within an iteration of the parent
    _values: dict[Index, Ints] = field(default_factory=dict)
    _hulls: dict[Tile, Region] = field(default_factory=dict)
    _spans: dict[Tile, tuple[Ints, Ints]] = field(default_factory=dict)

    @cached_property
    def first_steps(self) -> Array:
        """The first step of every iteration, shaped like `active` without the cores."""
        if self.parent is None:
            return np.zeros(1, np.int64)
        iterations = np.arange(len(self.active)).reshape(-1, *[1] * (self.active.ndim - 1))
        return np.asarray(self.parent.first_steps + self.start + iterations * self.length)

    @cached_property
    def instances(self) -> tuple[Array, Array]:
        """The first step and the core of each instance."""
        return self.select(self.first_steps), self.select(np.arange(self.active.shape[-1]))

    def select(self, grid: Array) -> Array:
        full = np.empty(self.active.shape, np.int64)
        full[...] = grid
        return full[self.active]

    def value(self, index: Index) -> Ints:
        """The index at each instance, or one integer if it is the same at all."""
        value = index if isinstance(index, int) else self._values.get(index)
        if value is None:
            value = self.select(evaluate(index, self.variables))
            low = least(value)
            high = greatest(value)
            if max(-low, high) > _INDEX_LIMIT:
                raise Error(f"The value of {index} is too large.")
            self._values[index] = value = low if low == high else value
        return value

    def values(self, indices: Sequence[Index]) -> list[Ints]:
        return [self.value(index) for index in indices]

    def span(self, tile: Tile) -> tuple[Ints, Ints]:
        """The tile's first byte and the one after its last, at each instance."""
        if tile not in self._spans:
            extents = zip(self.values(tile.shape), tile.strides, strict=True)
            elements = sum((extent - 1) * stride for extent, stride in extents) + 1
            start = self.value(tile.offset)
            self._spans[tile] = start, start + elements * tile.dtype.itemsize
        return self._spans[tile]

    def hull(self, tile: Tile) -> Region:
        hull = self._hulls.get(tile)
        if hull is None:
            start, end = self.span(tile)
            hull = self._hulls[tile] = Region(tile.memory, least(start), greatest(end))
        return hull

    def within(self, other: Scope) -> bool:
        return self is other or (self.parent is not None and self.parent.within(other))


@dataclass(frozen=True)
class Region:
    memory: str
    start: int
    end: int

    def overlaps(self, other: Region) -> bool:
        return self.memory == other.memory and self.start < other.end and other.start < self.end


def covered(regions: Iterable[Region], memory: str, granule: int = 1) -> list[Region]:
    """The stretches of a memory that the regions cover, in order and in whole granules."""
    stretches: list[Region] = []
    for region in sorted((r for r in regions if r.memory == memory), key=lambda r: r.start):
        start = region.start - region.start % granule
        end = round_up(region.end, granule)
        if stretches and start <= stretches[-1].end:
            last = stretches.pop()
            start = last.start
            end = max(last.end, end)
        stretches.append(Region(memory, start, end))
    return stretches


@dataclass(frozen=True, eq=False)
class Site:
    """An instruction where it stands in the program."""

    instruction: Instruction
    scope: Scope
    position: int  # its step within an iteration of the scope
    number: int  # among the kernel's instructions, in the order of the text

    @cached_property
    def steps(self) -> Array:
        return self.scope.first_steps.ravel() + self.position

    @property
    def work(self) -> Work:
        assert not isinstance(self.instruction, Sync)
        return self.instruction


class Trace:
    """The order in which a kernel issues its instructions.

    All cores take the same steps. A core whose loop is shorter passes the surplus in no time.
    """

    def __init__(self, kernel: Kernel, chip: Chip) -> None:
        self.kernel, self.chip = kernel, chip
        self.model = self  # the first trace of the same form
        self.sites: list[Site] = []
        self._passed = 0
        root = Scope(None, np.ones(kernel.cores, bool), {CORE.name: np.arange(kernel.cores)})
        self._unfold(kernel.body, root)
        self.length = root.length

    @property
    def work(self) -> list[Site]:
        return [site for site in self.sites if not isinstance(site.instruction, Sync)]

    def of_same_form(self, kernel: Kernel) -> Trace:
        """The trace of a kernel with the same loops and tiles. It shares the arrays."""
        twin = copy.copy(self)
        instructions = list(instructions_in(kernel.body))
        twin.kernel = kernel
        twin.sites = [replace(site, instruction=instructions[site.number]) for site in self.sites]
        return twin

    def _unfold(self, body: Sequence[Statement], scope: Scope) -> None:
        for statement in body:
            if isinstance(statement, Let):
                _define(scope.variables, statement.name, evaluate(statement.value, scope.variables))
            elif isinstance(statement, Loop):
                if inner := _enter(statement, scope):
                    self._unfold(statement.body, inner)
                    scope.length += inner.length * len(inner.active)
                else:
                    self._passed += len(list(instructions_in(statement.body)))
            else:
                self.sites.append(Site(statement, scope, scope.length, self._passed))
                self._passed += 1
                scope.length += 1
            check_issued(scope.length * scope.active.size)

    @cached_property
    def queues(self) -> Array:
        """The queue of each step, as a position in QUEUES."""
        queues = np.zeros(self.length, np.int64)
        for site in self.sites:
            queues[site.steps] = QUEUES.index(queue_of(site.instruction))
        return queues

    @cached_property
    def awaited(self) -> Array:
        """For each step, the signal's step that it waits for, NOTHING or EARLIER_KERNELS."""
        awaited = np.full(self.length, NOTHING, np.int64)
        credits = np.zeros(self.length, np.int64)
        signals: dict[str, list[Array]] = {}
        waits: dict[str, list[Array]] = {}
        for site in self.sites:
            match site.instruction:
                case Barrier():
                    awaited[site.steps] = EARLIER_KERNELS
                case Signal(event=event):
                    signals.setdefault(event, []).append(site.steps)
                case Wait(event=event, credit=credit):
                    waits.setdefault(event, []).append(site.steps)
                    credits[site.steps] = credit
        for event, groups in waits.items():
            steps = np.sort(np.concatenate(groups))
            sent = np.sort(np.concatenate([*signals.get(event, []), [self.length]]))
            turns = np.arange(len(steps)) - credits[steps]
            steps = steps[turns >= 0]
            needed = sent[np.minimum(turns[turns >= 0], len(sent) - 1)]
            if (needed > steps).any():
                raise Error(f"Deadlock: a wait for {event!r} comes before the signal it needs.")
            awaited[steps] = needed
        return awaited

    def site_at(self, step: int) -> Site:
        return next(site for site in self.sites if step in site.steps)

    def performed(self, site: Site) -> Array | bool:
        """Which instances do the work. The first core of a cluster stands for its fetch queue."""
        if queue_of(site.instruction) != "fetch":
            return True
        return np.asarray(site.scope.instances[1] % self.chip.cores_per_cluster == 0)


def check_issued(count: int, limit: int = limits.ISSUED_INSTRUCTIONS) -> None:
    if count > limit:
        raise Error(
            f"The program issues over {limit:,} instructions, which is the "
            "limit. Use a smaller input, or a chip with larger memories."
        )


def _define(variables: dict[str, Ints], name: str, value: Ints) -> None:
    if name in variables:
        raise Error(f"The variable {name!r} is defined twice.")
    variables[name] = np.asarray(value, np.int64)


def _enter(loop: Loop, scope: Scope) -> Scope | None:
    if scope.active.ndim > limits.NESTING:
        raise Error(f"Loops nest more than {limits.NESTING} deep, which is the limit.")
    longest = greatest(scope.value(loop.count))
    if longest <= 0:
        return None
    check_issued(longest * math.prod(scope.active.shape))
    iterations = np.arange(longest).reshape(-1, *[1] * scope.active.ndim)
    active = scope.active & (iterations < evaluate(loop.count, scope.variables))
    variables = dict(scope.variables)
    _define(variables, loop.variable, iterations)
    return Scope(scope, active, variables, start=scope.length)
