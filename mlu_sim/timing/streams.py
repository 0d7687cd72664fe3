"""Plays kernels one after another, and remembers what each did from the state that it met.

Only two kernels are in flight, so all that one inherits is how far it has already come. When that
state recurs, as it does from layer to layer, its cycles are known without playing it again.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlu_sim import isa
from mlu_sim.dtypes import Array
from mlu_sim.isa.index import ceil_div
from mlu_sim.timing.demands import reading_cycles
from mlu_sim.timing.prices import Prices
from mlu_sim.timing.queues import NO_LANE, ROWS_REACHED, UNKNOWN, State, Stream, play
from mlu_sim.timing.skipped import skipped_cycles
from mlu_sim.trace import NOTHING

# When the kernel before has finished. Earlier times must not be taken for UNKNOWN.
ORIGIN = 1 << 48
_FETCH = isa.QUEUES.index("fetch")
_CHANNELS = 2


@dataclass(frozen=True)
class Progress:
    """How far a kernel has come when the one before it finishes. Equal ones have one future."""

    lanes: Array = field(compare=False)  # [row, free, done, asked] by lane
    channels: Array = field(compare=False)  # [free, writing] by channel
    ends: Array = field(compare=False)  # of its first cells
    passed: int
    finish: int
    identity: bytes


class Played(NamedTuple):
    """One kernel, while the next did what it could. Times count from ORIGIN."""

    cycles: int
    starts: Array  # only if they were asked for
    ends: Array  # by cell of both kernels, or UNKNOWN for those passed before or not yet
    progress: Progress | None  # of the next


def played(
    first: Prices,
    second: Prices | None,
    progress: Progress | None,
    with_starts: bool = False,
) -> Played:
    """Without any `progress`, the chip is idle."""
    kernels = [first, second] if second else [first]
    stream = _stream(kernels, first.chip.barrier_cycles if progress else 0)
    state = _state(kernels, progress, with_starts)
    play(stream, state)
    assert not state.pending[0], "a verified program cannot deadlock"
    finish = max(int(state.finish[0]), ORIGIN)
    cycles = finish - ORIGIN
    if first.trace.is_abridged:
        cycles += skipped_cycles(first, state.end[: first.cell_count], ORIGIN)
    onward = _progress(first, second, state, finish) if second else None
    return Played(cycles, state.start, state.end, onward)


def _stream(kernels: Sequence[Prices], barrier_cycles: int) -> Stream:
    traces = [kernel.trace for kernel in kernels]
    first, last = traces[0], traces[-1]
    lengths = [trace.length for trace in traces]
    cores = np.array([trace.kernel.cores for trace in traces])
    widths = cores.repeat(lengths)
    following, awaited = [first.following], [first.awaited]
    if len(traces) > 1:
        onward = first.length + last.first_steps[first.queues]
        following = [np.where(first.following < first.length, first.following, onward)]
        following.append(last.following + first.length)
        awaited.append(np.where(last.awaited > NOTHING, last.awaited + first.length, last.awaited))
    return Stream(
        kernel=np.arange(len(traces)).repeat(lengths),
        queue=_joined([trace.queues for trace in traces]),
        following=_joined(following),
        awaited=_joined(awaited),
        channel=_joined([prices.channel for prices in kernels]),
        latency=_joined([prices.latency for prices in kernels]),
        first_cell=widths.cumsum() - widths,
        place=_joined([prices.place for prices in kernels]),
        first_costs=kernels[0].costs,
        second_costs=kernels[-1].costs,
        cores=cores,
        earliest=np.array([0, ORIGIN]),
        opening=ORIGIN + barrier_cycles + reading_cycles(first.kernel.table, kernels[0].chip),
        cluster_size=kernels[0].chip.cores_per_cluster,
    )


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _cells(prices: Prices) -> int:
    """Those that the lanes have to pass. A cluster has one fetch queue."""
    trace = prices.trace
    fetches = np.count_nonzero(trace.queues == _FETCH)
    clusters = ceil_div(trace.kernel.cores, prices.chip.cores_per_cluster)
    return int((trace.length - fetches) * trace.kernel.cores + fetches * clusters)


def _first_rows(kernels: Sequence[Prices], passed: int) -> Array:
    """For each lane, its first row once it has `passed` so many of the kernels."""
    chip = kernels[0].chip
    end = sum(prices.trace.length for prices in kernels)
    firsts = [end] * len(isa.QUEUES)
    start = end
    for trace in (prices.trace for prices in reversed(kernels[passed:])):
        start -= trace.length
        own = zip(trace.first_steps.tolist(), firsts, strict=True)
        firsts = [start + step if step < trace.length else later for step, later in own]
    rows = np.empty((chip.clusters, chip.cores_per_cluster, len(firsts)), np.int64)
    rows[...] = firsts
    rows[:, 1:, _FETCH] = end
    return rows.ravel()


def _state(kernels: Sequence[Prices], progress: Progress | None, with_starts: bool) -> State:
    length = kernels[0].trace.length
    pending = np.array(list(map(_cells, kernels)))
    finish = np.zeros(2, np.int64)
    end = np.zeros(sum(prices.cell_count for prices in kernels), np.int64)
    if progress:
        row, free, done, asked = progress.lanes.copy()
        row = np.where(row < length, row, _first_rows(kernels, passed=1))
        channel_free, writing = progress.channels.copy()
        end[: len(progress.ends)] = progress.ends
        pending[0] -= progress.passed
        finish[0] = progress.finish
    else:
        row = _first_rows(kernels, passed=0)
        free, done, asked = np.array([[ORIGIN], [ORIGIN], [UNKNOWN]]).repeat(len(row), 1)
        channel_free, writing = np.zeros((2, _CHANNELS), np.int64)
    missing, first_waiter, next_lane, requests = np.full((4, len(row)), NO_LANE, np.int64)
    return State(
        row=row,
        free=free,
        done=done,
        asked=asked,
        missing=missing,
        first_waiter=first_waiter,
        next_lane=next_lane,
        pending=pending,
        finish=finish,
        channel_free=channel_free,
        writing=writing,
        requests=requests,
        counts=np.zeros(2, np.int64),
        start=np.zeros(len(end) * with_starts, np.int64),
        end=end,
    )


def _progress(first: Prices, second: Prices, state: State, finish: int) -> Progress:
    """Nothing can start before the earliest request, so all times before that are alike."""
    floor = int(state.asked.min(initial=finish, where=state.asked != UNKNOWN))

    def moved(times: Array) -> Array:
        return np.where(times == UNKNOWN, UNKNOWN, np.maximum(times, floor) + (ORIGIN - finish))

    length, cores = first.trace.length, second.trace.kernel.cores
    lanes = np.array([state.row - length, *moved(np.array([state.free, state.done, state.asked]))])
    channels = np.array([moved(state.channel_free), state.writing * (state.channel_free > floor)])
    reached = max(int(state.counts[ROWS_REACHED]) - length, 0)
    ends = moved(state.end[first.cell_count :][: reached * cores])
    return Progress(
        lanes,
        channels,
        ends,
        passed=_cells(second) - int(state.pending[1]),
        finish=max(int(state.finish[1]) - finish, 0) + ORIGIN,
        identity=b"".join(array.tobytes() for array in (lanes, channels, ends)),
    )


class Player:
    def __init__(self) -> None:
        self._states: list[Progress | None] = [None]
        self._numbers: dict[Progress | None, int] = {None: 0}
        self._outcomes: dict[tuple[Prices, Prices | None, int], tuple[int, int]] = {}

    def for_only(self, kernels: Collection[Prices]) -> "Player":
        """One that knows what this one does of these kernels."""
        kept = {*kernels, None}
        player = Player()
        for (kernel, following, number), (cycles, onward) in self._outcomes.items():
            if kernel in kept and following in kept:
                before, after = (player._number(self._states[n]) for n in (number, onward))
                player._outcomes[kernel, following, before] = cycles, after
        return player

    def _number(self, progress: Progress | None) -> int:
        if progress not in self._numbers:
            self._numbers[progress] = len(self._states)
            self._states.append(progress)
        return self._numbers[progress]

    def durations(self, runs: Sequence[Prices]) -> Array:
        """Of each run, from the end of the one before."""
        taken: list[int] = []
        number = 0
        for kernel, following in itertools.zip_longest(runs, runs[1:]):
            step = kernel, following, number
            if step not in self._outcomes:
                outcome = played(kernel, following, self._states[number])
                self._outcomes[step] = outcome.cycles, self._number(outcome.progress)
            cycles, number = self._outcomes[step]
            if taken and kernel.is_abridged_and_unfenced:
                cycles = self._beside(kernel, runs[len(taken) - 1], taken[-1])
            taken.append(cycles)
        return np.array(taken, np.int64)

    def _beside(self, kernel: Prices, earlier: Prices, head_start: int) -> int:
        """The iterations that are left out also run beside the kernel before, so it plays alone."""
        step = kernel, None, 0
        if step not in self._outcomes:
            self._outcomes[step] = played(kernel, None, None).cycles, 0
        return max(self._outcomes[step][0] + int(earlier.service.sum()) - head_start, 0)


def cell_times(runs: Sequence[Prices]) -> Iterator[tuple[Array, Array]]:
    """For each run, when its cells start and end: [step, core]."""
    progress = None
    elapsed = 0
    early = np.zeros((2, 0), np.int64)
    for kernel, following in itertools.zip_longest(runs, runs[1:]):
        outcome = played(kernel, following, progress, with_starts=True)
        times = np.stack([outcome.starts, outcome.ends])
        times = np.where(outcome.starts == UNKNOWN, UNKNOWN, times + (elapsed - ORIGIN))
        own, onward = np.split(times, [kernel.cell_count], 1)
        starts, ends = np.maximum(own, early) if early.size else own
        yield starts.reshape(kernel.shape), ends.reshape(kernel.shape)
        progress, early = outcome.progress, onward
        elapsed += outcome.cycles
