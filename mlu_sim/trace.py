"""A kernel's loops as arrays, so that one numpy call covers every iteration on every core."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlu_sim import limits
from mlu_sim.abridging import Budget, iterations_kept, sample
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.isa import (
    QUEUES,
    Barrier,
    Exchange,
    Instruction,
    Queue,
    Signal,
    Store,
    Sync,
    Wait,
    Work,
    queue_of,
    tile_written,
    tiles_read,
)
from mlu_sim.isa.index import CORE, Index, Ints, evaluate, greatest, least, round_up, variables_of
from mlu_sim.isa.operands import Tile
from mlu_sim.isa.program import Kernel, Let, Loop, Statement, instructions_in
from mlu_sim.lazy import lazy

# What a step waits for, where that is not the step of a signal.
NOTHING = -1
EARLIER_KERNELS = -2


class _Values(NamedTuple):
    """Of an index."""

    each: Ints
    least: int
    greatest: int


@dataclass(eq=False)
class Scope:
    """The body of a loop. An instance is one iteration of it on one core."""

    parent: Scope | None
    active: Array  # by loop, innermost first, then by core: whether the instance exists
    variables: dict[str, Ints]
    length: int = 0  # steps in one iteration
    start: int = 0  # the loop's first step within an iteration of the parent
    weights: Array | None = None  # if loops are abridged: for how many instances each stands
    _values: dict[Index, _Values] = field(default_factory=dict)
    _spans: dict[Tile, Span] = field(default_factory=dict)

    @lazy
    def first_steps(self) -> Array:
        """The first step of every iteration, shaped like `active` without the cores."""
        if self.parent is None:
            return np.zeros(1, np.int64)
        iterations = np.arange(len(self.active)).reshape(-1, *[1] * (self.active.ndim - 1))
        return np.asarray(self.parent.first_steps + self.start + iterations * self.length)

    @lazy
    def first_step(self) -> int:
        return self.start + (self.parent.first_step if self.parent else 0)

    @lazy
    def instances(self) -> tuple[Array, Array]:
        """The first step and the core of each instance."""
        return self.select(self.first_steps), self.select(np.arange(self.active.shape[-1]))

    @lazy
    def first_instances(self) -> Array:
        """Of each iteration that any core takes."""
        cores = self.active.sum(-1).ravel()
        return np.asarray((cores.cumsum() - cores)[cores > 0])

    @lazy
    def cells(self) -> Array:
        """Where each instance starts, in an array by step and core that is read as flat."""
        steps, cores = self.instances
        return np.asarray(steps * self.active.shape[-1] + cores)

    @lazy
    def is_full(self) -> bool:
        """Whether every core takes every iteration."""
        return bool(self.active.all())

    @lazy
    def instance_weights(self) -> Ints:
        return 1 if self.weights is None else self.select(self.weights)

    def select(self, grid: Array) -> Array:
        full = np.empty(self.active.shape, np.int64)
        full[...] = grid
        return full.ravel() if self.is_full else full[self.active]

    def value(self, index: Index) -> Ints:
        """The index at each instance, or one integer if it is the same at all."""
        return index if isinstance(index, int) else self._evaluated(index).each

    def values(self, indices: Sequence[Index]) -> list[Ints]:
        return [own if isinstance(own, int) else self._evaluated(own).each for own in indices]

    def least(self, index: Index) -> int:
        return index if isinstance(index, int) else self._evaluated(index).least

    def greatest(self, index: Index) -> int:
        return index if isinstance(index, int) else self._evaluated(index).greatest

    def least_of(self, indices: Sequence[Index]) -> list[int]:
        return [own if isinstance(own, int) else self._evaluated(own).least for own in indices]

    def greatest_of(self, indices: Sequence[Index]) -> list[int]:
        return [own if isinstance(own, int) else self._evaluated(own).greatest for own in indices]

    def _evaluated(self, index: Index) -> _Values:
        values = self._values.get(index)
        if values is None:
            each = self.select(evaluate(index, self.variables))
            low, high = least(each), greatest(each)
            if max(-low, high) > limits.INDEX:
                raise Error(f"The value of {index} is too large.")
            values = self._values[index] = _Values(low if low == high else each, low, high)
        return values

    def stays_within(self, start: Index, extent: Index, limit: int) -> bool:
        """Whether a stretch lies in 0..limit at every instance."""
        if isinstance(start, int) and isinstance(extent, int):
            return 0 <= start <= limit - extent
        if self.least(start) < 0:
            return False
        surely = self.greatest(start) + self.greatest(extent) <= limit
        return surely or greatest(self.value(start) + self.value(extent)) <= limit

    def span(self, tile: Tile) -> Span:
        span = self._spans.get(tile)
        if span is None:
            extents = zip(self.values(tile.shape), tile.strides, strict=True)
            elements = sum([(extent - 1) * stride for extent, stride in extents], 1)
            start = self.value(tile.offset)
            end = start + elements * tile.dtype.itemsize
            hull = Region(tile.memory, self.least(tile.offset), greatest(end))
            span = self._spans[tile] = Span(start, end, hull)
        return span

    def hull(self, tile: Tile) -> Region:
        return self.span(tile).hull

    def within(self, other: Scope) -> bool:
        return self is other or (self.parent is not None and self.parent.within(other))


class Region(NamedTuple):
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


class Span(NamedTuple):
    """Of a tile."""

    start: Ints  # its first byte at each instance
    end: Ints  # the one after its last
    hull: Region  # of all instances


class Use(NamedTuple):
    """Of a tile, by all instances of one instruction."""

    tile: Tile
    writes: bool
    start: Ints
    end: Ints
    hull: Region


@dataclass(eq=False)
class Site:
    """An instruction where it stands in the program."""

    instruction: Instruction
    scope: Scope
    position: int  # its step within an iteration of the scope
    number: int  # among the kernel's instructions, in the order of the text
    queue: Queue

    @property
    def first_step(self) -> int:
        return self.scope.first_step + self.position

    @lazy
    def work(self) -> Work:
        assert isinstance(self.instruction, Work)
        return self.instruction

    @lazy
    def reads(self) -> list[Tile]:
        return tiles_read(self.work)

    @lazy
    def written(self) -> Tile | None:
        return tile_written(self.work)

    @lazy
    def tiles(self) -> list[Tile]:
        return [*self.reads, self.written] if self.written else self.reads

    @lazy
    def uses(self) -> list[Use]:
        """In the order of its tiles."""
        span, reads = self.scope.span, len(self.reads)
        return [Use(tile, number == reads, *span(tile)) for number, tile in enumerate(self.tiles)]


class Trace:
    """The order in which a kernel issues its instructions.

    All cores take the same steps. A core whose loop is shorter passes the surplus in no time.
    """

    def __init__(
        self,
        kernel: Kernel,
        chip: Chip,
        arguments: Mapping[str, int] = {},
        budget: Budget | None = None,
    ) -> None:
        """Without a `budget` it has every iteration."""
        self.kernel, self.chip = kernel, chip
        self._model: Trace | None = None
        self.sites: list[Site] = []
        self._passed = 0
        self._leaders: dict[Scope, Array] = {}
        self._kept = iterations_kept(kernel, arguments, budget) if budget else {}
        variables: dict[str, Ints] = {name: np.int64(value) for name, value in arguments.items()}
        variables |= {CORE.name: np.arange(kernel.cores), **kernel.table_variables}
        root = Scope(None, np.ones(kernel.cores, bool), variables)
        self._site_of = self._unfold(kernel.body, root)  # by step: a position in `sites`
        self.length = root.length
        self.work = _working(self.sites)
        self.is_abridged = any(site.scope.weights is not None for site in self.sites)

    @property
    def model(self) -> Trace:
        """The first trace of the same form."""
        return self._model or self

    def of_same_form(self, kernel: Kernel) -> Trace:
        """The trace of a kernel with the same loops and tiles. It shares the arrays."""
        twin = copy.copy(self)
        instructions = list(instructions_in(kernel.body))
        twin.kernel = kernel
        twin._model = self.model
        twin.sites = [
            Site(instructions[site.number], site.scope, site.position, site.number, site.queue)
            for site in self.sites
        ]
        twin.work = _working(twin.sites)
        return twin

    def _unfold(self, body: Sequence[Statement], scope: Scope) -> Array:
        """Returns the site of each step in one iteration."""
        stretches: list[Array] = []
        latest: list[int] = []
        for statement in body:
            if isinstance(statement, Loop):
                statement = _unguarded(statement, scope)
            if isinstance(statement, Let):
                _define(scope.variables, statement.name, evaluate(statement.value, scope.variables))
            elif not isinstance(statement, Loop):
                latest.append(len(self.sites))
                queue = queue_of(statement)
                self.sites.append(Site(statement, scope, scope.length, self._passed, queue))
                self._passed += 1
                scope.length += 1
            elif inner := _enter(statement, scope, self._kept.get(id(statement))):
                iteration = self._unfold(statement.body, inner)
                scope.length += inner.length * len(inner.active)
                check_issued(scope.length * scope.active.size)
                iterations = iteration[None].repeat(len(inner.active), 0).ravel()
                stretches += [np.array(latest, np.int32), iterations]
                latest = []
            else:
                self._passed += len(list(instructions_in(statement.body)))
        check_issued(scope.length * scope.active.size)
        return np.concatenate([*stretches, np.array(latest, np.int32)])

    def by_step(self, by_site: Sequence[int]) -> Array:
        return np.array(by_site, np.int64)[self._site_of]

    @lazy
    def queues(self) -> Array:
        """The queue of each step, as a position in QUEUES."""
        return self.by_step(self._queues_of_sites)

    @lazy
    def _queues_of_sites(self) -> list[int]:
        return [QUEUES.index(site.queue) for site in self.sites]

    @lazy
    def following(self) -> Array:
        """For each step, the next of the same queue, or the length."""
        order = self.queues.astype(np.int8).argsort(kind="stable")
        queues = self.queues[order]
        following = np.empty_like(order)
        following[order[:-1]] = np.where(queues[:-1] == queues[1:], order[1:], self.length)
        following[order[-1:]] = self.length
        return following

    @lazy
    def first_steps(self) -> Array:
        """For each queue, its first step, or the length."""
        firsts = dict(zip(self._queues_of_sites[::-1], self.sites[::-1], strict=True))
        queues = range(len(QUEUES))
        return np.array(
            [firsts[own].first_step if own in firsts else self.length for own in queues]
        )

    @lazy
    def awaited(self) -> Array:
        """For each step, the signal's step that it waits for, NOTHING or EARLIER_KERNELS."""
        events: dict[str, int] = {}
        marks, credits = [NOTHING] * len(self.sites), [0] * len(self.sites)
        groups = [0] * len(self.sites)  # an event's waits have an odd one, and its signals the next
        for number, site in enumerate(self.sites):
            own = site.instruction
            if isinstance(own, Signal):
                groups[number] = 2 * events.setdefault(own.event, len(events)) + 2
            elif isinstance(own, Wait):
                groups[number] = 2 * events.setdefault(own.event, len(events)) + 1
                credits[number] = own.credit
            elif isinstance(own, Barrier):
                marks[number] = EARLIER_KERNELS
        awaited, by_step = self.by_step(marks), self.by_step(groups)
        steps = by_step.argsort(kind="stable")
        ordered = by_step[steps]
        edges = ordered.searchsorted(np.arange(2 * len(events) + 2))
        (places,) = (ordered & 1).nonzero()
        waits, group = steps[places], ordered[places]
        turns = places - edges[group] - self.by_step(credits)[waits]
        wanted = edges[group + 1] + turns
        signals = np.where(wanted < edges[group + 2], steps.take(wanted, mode="clip"), self.length)
        awaited[waits] = signals = np.where(turns < 0, NOTHING, signals)
        for late in group[signals > waits][:1]:
            event = list(events)[late // 2]
            raise Error(f"Deadlock: a wait for {event!r} comes before the signal it needs.")
        return awaited

    @property
    def exchanges(self) -> list[tuple[Site, Exchange]]:
        pairs = ((site, site.instruction) for site in self.sites if site.queue == "exchange")
        return [(site, exchange) for site, exchange in pairs if isinstance(exchange, Exchange)]

    def site_at(self, step: int) -> Site:
        return self.sites[int(self._site_of[step])]

    def performed(self, site: Site) -> Array | bool:
        """Which instances do the work. The first core of a cluster stands for its fetch queue."""
        if site.queue != "fetch":
            return True
        if site.scope not in self._leaders:
            self._leaders[site.scope] = site.scope.instances[1] % self.chip.cores_per_cluster == 0
        return self._leaders[site.scope]


def _unguarded(statement: Loop, scope: Scope) -> Statement:
    """A loop that only decides whether to store is no loop where it always does."""
    match statement:
        case Loop(variable, count, (Store(box, tile) as store,)):
            is_once = scope.least(count) == 1 == scope.greatest(count)
            used = map(variables_of, (*box.origin, tile.offset, *tile.shape))
            return store if is_once and variable not in set().union(*used) else statement
    return statement


def _working(sites: Sequence[Site]) -> list[Site]:
    acting = (site for site in sites if not isinstance(site.instruction, Sync))
    return [site for site in acting if site.queue != "exchange"]


def check_issued(count: int) -> None:
    if count > limits.ISSUED_INSTRUCTIONS:
        raise Error(
            f"The program issues over {limits.ISSUED_INSTRUCTIONS:,} instructions, which is the "
            "limit. Use a smaller input, or a chip with larger memories."
        )


def _define(variables: dict[str, Ints], name: str, value: Ints) -> None:
    if name in variables:
        raise Error(f"The variable {name!r} is defined twice.")
    variables[name] = np.asarray(value, np.int64)


def _enter(loop: Loop, scope: Scope, most_kept: int | None) -> Scope | None:
    if scope.active.ndim > limits.NESTING:
        raise Error(f"Loops nest more than {limits.NESTING} deep, which is the limit.")
    longest = scope.greatest(loop.count)
    if longest <= 0:
        return None
    counts = evaluate(loop.count, scope.variables)
    kept = sample(longest, most_kept) if most_kept else None
    check_issued((len(kept.values) if kept else longest) * math.prod(scope.active.shape))
    iterations = (kept.values if kept else np.arange(longest)).reshape(-1, *[1] * scope.active.ndim)
    active = scope.active & (iterations < counts)
    variables = dict(scope.variables)
    _define(variables, loop.variable, iterations)
    weights = scope.weights
    if kept:
        weights = kept.weights(counts, scope.active.ndim) * (1 if weights is None else weights)
    return Scope(scope, active, variables, start=scope.length, weights=weights)
