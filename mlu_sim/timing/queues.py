"""When each instruction starts and ends, given in-order queues that share two channels.

A lane is one queue of one core. Lanes run ahead freely until they need a signal that has not
been timed yet, or a channel. Channel requests are then served one by one, earliest first.
"""

from typing import NamedTuple

import numpy as np

from mlu_sim.compiled import compiled, compiled_part
from mlu_sim.dtypes import Array
from mlu_sim.isa import QUEUES
from mlu_sim.trace import EARLIER_KERNELS

_LANES_PER_CORE = len(QUEUES)
_FETCH = QUEUES.index("fetch")
_STORE = QUEUES.index("store")
UNKNOWN = -1


class Stream(NamedTuple):
    """A whole program. A row is a step of a kernel, and a cell is a row on one core."""

    # By row.
    kernel: Array
    queue: Array
    following: Array  # the next row of the same queue
    awaited: Array  # a row, or one of the marks in `trace`
    channel: Array
    latency: Array
    first_cell: Array
    first_price: Array  # the same, in the next three arrays, which the runs of one form share
    busy: Array
    service: Array  # cycles of the channel
    turn: Array  # and more, if it waits behind a copy that goes the other way
    # By kernel.
    cores: Array
    extents: Array  # its rows times its cores
    cells: Array  # how many of them the lanes have to pass
    # By queue.
    first_row: Array
    cluster_size: int
    barrier_cycles: int
    # If not 0, the times of cells are not kept: kernels take turns in two stretches of this length.
    stretch: int
    opening: int = 0  # when the barriers of the first kernel release


class _State(NamedTuple):
    row: Array  # by lane, as are the next four
    free: Array  # when it can start another instruction
    done: Array  # when all that it has started is finished
    asked: Array  # since when it waits for a channel, or UNKNOWN
    missing: Array  # the cell of the signal that it was last seen to lack, or UNKNOWN
    pending: Array  # by kernel: cells not passed yet
    finish: Array  # by kernel
    finished: Array  # one number: how many kernels are over
    channel_free: Array
    writing: Array  # by channel: whether the last copy was a store
    requests: Array  # a heap of the lanes that wait for a channel
    request_count: Array  # one number
    start: Array  # by cell
    end: Array


@compiled_part
def _ready_time(stream: Stream, state: _State, lane: int) -> int:
    """When the lane's next instruction may start, or UNKNOWN."""
    row = state.row[lane]
    core = lane // _LANES_PER_CORE
    kernel = stream.kernel[row]
    awaited = stream.awaited[row]
    # Only two kernels are in flight at a time.
    last_needed = kernel - 1 if awaited == EARLIER_KERNELS else kernel - 2
    if last_needed >= state.finished[0]:
        return UNKNOWN
    time: int = state.free[lane]
    if last_needed >= 0:
        delay = stream.barrier_cycles if awaited == EARLIER_KERNELS else 0
        time = max(time, state.finish[last_needed] + delay)
    elif awaited == EARLIER_KERNELS:
        time = max(time, stream.opening)
    if awaited >= 0:
        first = core
        stop = core + 1
        if stream.queue[awaited] == _FETCH:
            first = core - core % stream.cluster_size
            stop = first + 1
        elif stream.queue[row] == _FETCH:
            stop = min(core + stream.cluster_size, stream.cores[kernel])
        for sender in range(first, stop):
            sent = state.end[stream.first_cell[awaited] + sender]
            if sent == UNKNOWN:
                state.missing[lane] = stream.first_cell[awaited] + sender
                return UNKNOWN
            time = max(time, sent)
    return time


@compiled_part
def _retire(stream: Stream, state: _State, lane: int, start: int, released: int) -> None:
    row = state.row[lane]
    cell = stream.first_cell[row] + lane // _LANES_PER_CORE
    kernel = stream.kernel[row]
    busy = stream.busy[stream.first_price[row] + lane // _LANES_PER_CORE]
    state.free[lane] = max(start + busy, released)
    latency = stream.latency[row] if busy else 0
    state.done[lane] = max(state.done[lane], state.free[lane] + latency)
    state.start[cell] = start
    state.end[cell] = state.done[lane]
    state.row[lane] = stream.following[row]
    state.finish[kernel] = max(state.finish[kernel], state.done[lane])
    state.pending[kernel] -= 1
    while state.finished[0] < len(state.pending) and not state.pending[state.finished[0]]:
        over = state.finished[0]
        if over:
            state.finish[over] = max(state.finish[over], state.finish[over - 1])
        if stream.stretch:
            first = over % 2 * stream.stretch
            for own in range(first, first + stream.extents[over]):
                state.end[own] = UNKNOWN
        state.finished[0] += 1


@compiled_part
def _advance(stream: Stream, state: _State, cluster: int) -> None:
    """Run a cluster's lanes as far as they go without a channel."""
    first = cluster * stream.cluster_size * _LANES_PER_CORE
    moved = True
    while moved:
        moved = False
        for lane in range(first, first + stream.cluster_size * _LANES_PER_CORE):
            if state.missing[lane] != UNKNOWN and state.end[state.missing[lane]] == UNKNOWN:
                continue
            state.missing[lane] = UNKNOWN
            core = lane // _LANES_PER_CORE
            while state.row[lane] < len(stream.kernel) and state.asked[lane] == UNKNOWN:
                row = state.row[lane]
                if core >= stream.cores[stream.kernel[row]]:
                    state.row[lane] = stream.following[row]
                    continue
                start = _ready_time(stream, state, lane)
                if start == UNKNOWN:
                    break
                if stream.service[stream.first_price[row] + core]:
                    state.asked[lane] = start
                    _push(state, lane)
                else:
                    _retire(stream, state, lane, start, start)
                    moved = True


@compiled_part
def _precedes(state: _State, lane: int, other: int) -> bool:
    return bool((state.asked[lane], lane) < (state.asked[other], other))


@compiled_part
def _push(state: _State, lane: int) -> None:
    """heapq works on lists, which cannot be used without counting references."""
    heap, place = state.requests, state.request_count[0]
    state.request_count[0] += 1
    while place and _precedes(state, lane, heap[(place - 1) // 2]):
        heap[place] = heap[(place - 1) // 2]
        place = (place - 1) // 2
    heap[place] = lane


@compiled_part
def _pop(state: _State) -> int:
    """The earliest request."""
    state.request_count[0] -= 1
    heap, left = state.requests, state.request_count[0]
    first: int = heap[0]
    place = 0
    while 2 * place + 1 < left:
        child = 2 * place + 1
        if child + 1 < left and _precedes(state, heap[child + 1], heap[child]):
            child += 1
        if _precedes(state, heap[left], heap[child]):
            break
        heap[place] = heap[child]
        place = child
    heap[place] = heap[left]
    return first


@compiled
def _run(stream: Stream, state: _State, clusters: int) -> None:
    announced = -1
    while True:
        while announced != state.finished[0]:  # the end of a kernel can release any lane
            announced = state.finished[0]
            for cluster in range(clusters):
                _advance(stream, state, cluster)
        if not state.request_count[0]:
            return
        lane = _pop(state)
        start = state.asked[lane]
        row, core = state.row[lane], lane // _LANES_PER_CORE
        channel = stream.channel[row]
        service = stream.service[stream.first_price[row] + core]
        writes = stream.queue[row] == _STORE
        if writes != state.writing[channel] and start < state.channel_free[channel]:
            service += stream.turn[stream.first_price[row] + core]
        state.writing[channel] = writes
        state.channel_free[channel] = max(state.channel_free[channel], start) + service
        state.asked[lane] = UNKNOWN
        _retire(stream, state, lane, start, state.channel_free[channel])
        _advance(stream, state, core // stream.cluster_size)


def play(stream: Stream, clusters: int) -> tuple[Array, Array, Array]:
    """The start and the end of each cell, and the end of each kernel."""
    rows = np.tile(stream.first_row, (clusters, stream.cluster_size, 1))
    rows[:, 1:, _FETCH] = len(stream.kernel)  # a cluster has one such queue
    cells = 2 * stream.stretch or stream.extents.sum()
    state = _State(
        row=rows.ravel(),
        free=np.zeros(rows.size, np.int64),
        done=np.zeros(rows.size, np.int64),
        asked=np.full(rows.size, UNKNOWN, np.int64),
        missing=np.full(rows.size, UNKNOWN, np.int64),
        pending=stream.cells.copy(),
        finish=np.zeros(len(stream.cores), np.int64),
        finished=np.zeros(1, np.int64),
        channel_free=np.zeros(2, np.int64),
        writing=np.zeros(2, bool),
        requests=np.zeros(rows.size, np.int64),
        request_count=np.zeros(1, np.int64),
        start=np.zeros(cells, np.int64),
        end=np.full(cells, UNKNOWN, np.int64),
    )
    _run(stream, state, clusters)
    assert not state.pending.any(), "a verified program cannot deadlock"
    return state.start, state.end, state.finish
