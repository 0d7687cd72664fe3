"""When each instruction starts and ends, given in-order queues that share two channels.

A lane is one queue of one core. Lanes run ahead freely until they need a signal that has not
been timed yet, or a channel. Channel requests are then served one by one, earliest first.
Only the first core uses its exchange lane, which stands for the card's.
Two kernels are in flight, and a play ends when the first of them has passed all its steps.
"""

from typing import NamedTuple

from mlu_sim.compiled import compiled, compiled_part
from mlu_sim.dtypes import Array
from mlu_sim.isa import QUEUES
from mlu_sim.trace import EARLIER_KERNELS

_LANES_PER_CORE = len(QUEUES)
_FETCH = QUEUES.index("fetch")
_STORE = QUEUES.index("store")
UNKNOWN = 0  # among times, so that fresh memory need not be filled
NO_LANE = -1
FREE = -1  # among the places of costs


# What a cell takes: its queue, its channel, and more if it waits behind a copy the other way.
BUSY, SERVICE, TURN = range(3)


class Stream(NamedTuple):
    """The kernels in flight. A row is a step of a kernel, and a cell is a row on one core."""

    # By row.
    kernel: Array  # 0 or 1
    queue: Array
    following: Array  # the next row of the same queue
    awaited: Array  # a row, or one of the marks in `trace`
    channel: Array
    latency: Array
    first_cell: Array
    place: Array  # among its kernel's costs
    # By BUSY, SERVICE and TURN, by place and by core. They are large, so they are not joined.
    first_costs: Array
    second_costs: Array
    # By kernel.
    cores: Array
    earliest: Array  # when its first instruction may start
    opening: int  # when the barriers of the first kernel release
    cluster_size: int


class State(NamedTuple):
    row: Array  # by lane, as are the next six
    free: Array  # when it can start another instruction
    done: Array  # when all that it has started is finished
    asked: Array  # since when it waits for a channel, or UNKNOWN
    missing: Array  # the cell of the signal that it last waited for
    first_waiter: Array  # of those that wait for one of its signals
    next_lane: Array  # in the list of waiters that it is in, or in that of the lanes that are awake
    pending: Array  # by kernel: cells not passed yet
    finish: Array  # by kernel
    channel_free: Array
    writing: Array  # by channel: whether the last copy was a store
    requests: Array  # a heap of the lanes that wait for a channel
    counts: Array  # the requests in that heap, and the rows that any lane has reached
    start: Array  # by cell, or empty if that is of no interest
    end: Array  # by cell


_REQUESTS, ROWS_REACHED = range(2)


@compiled_part
def _cost(stream: Stream, kind: int, row: int, core: int) -> int:
    place = stream.place[row]
    if place == FREE:
        return 0
    if stream.kernel[row]:
        return int(stream.second_costs[kind, place, core])
    return int(stream.first_costs[kind, place, core])


@compiled_part
def _await(state: State, lane: int, sender: int) -> None:
    state.next_lane[lane], state.first_waiter[sender] = state.first_waiter[sender], lane


@compiled_part
def _ready_time(stream: Stream, state: State, lane: int) -> int:
    """When the lane's next instruction may start. If that is UNKNOWN, it waits for the sender."""
    row = state.row[lane]
    core = lane // _LANES_PER_CORE
    kernel = stream.kernel[row]
    awaited = stream.awaited[row]
    time: int = max(state.free[lane], stream.earliest[kernel])
    if awaited == EARLIER_KERNELS:
        return UNKNOWN if kernel else max(time, stream.opening)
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
                _await(state, lane, sender * _LANES_PER_CORE + stream.queue[awaited])
                return UNKNOWN
            time = max(time, sent)
    return time


@compiled_part
def _retire(stream: Stream, state: State, lane: int, start: int, released: int) -> None:
    row = state.row[lane]
    core = lane // _LANES_PER_CORE
    cell = stream.first_cell[row] + core
    kernel = stream.kernel[row]
    busy = _cost(stream, BUSY, row, core)
    state.free[lane] = max(start + busy, released)
    latency = stream.latency[row] if busy else 0
    state.done[lane] = max(state.done[lane], state.free[lane] + latency)
    if len(state.start):
        state.start[cell] = start
    state.end[cell] = state.done[lane]
    state.row[lane] = stream.following[row]
    state.finish[kernel] = max(state.finish[kernel], state.done[lane])
    state.pending[kernel] -= 1
    state.counts[ROWS_REACHED] = max(state.counts[ROWS_REACHED], row + 1)


@compiled_part
def _run(stream: Stream, state: State, lane: int) -> None:
    """Until the lane needs a channel or a signal."""
    core = lane // _LANES_PER_CORE
    while state.row[lane] < len(stream.kernel):
        row = state.row[lane]
        if core >= stream.cores[stream.kernel[row]]:
            state.row[lane] = stream.following[row]
            continue
        start = _ready_time(stream, state, lane)
        if start == UNKNOWN:
            return
        if _cost(stream, SERVICE, row, core):
            state.asked[lane] = start
            _push(state, lane)
            return
        _retire(stream, state, lane, start, start)


@compiled_part
def _advance(stream: Stream, state: State, awake: int) -> None:
    """Run a lane, and then those that its signals wake, and so on."""
    state.next_lane[awake] = NO_LANE
    while awake != NO_LANE:
        lane, awake = awake, state.next_lane[awake]
        _run(stream, state, lane)
        waiter, state.first_waiter[lane] = state.first_waiter[lane], NO_LANE
        while waiter != NO_LANE:
            following = state.next_lane[waiter]
            if state.end[state.missing[waiter]] == UNKNOWN:
                _await(state, waiter, lane)
            else:
                state.next_lane[waiter], awake = awake, waiter
            waiter = following


@compiled_part
def _precedes(state: State, lane: int, other: int) -> bool:
    return bool((state.asked[lane], lane) < (state.asked[other], other))


@compiled_part
def _push(state: State, lane: int) -> None:
    """heapq works on lists, which cannot be used without counting references."""
    heap, place = state.requests, state.counts[_REQUESTS]
    state.counts[_REQUESTS] += 1
    while place and _precedes(state, lane, heap[(place - 1) // 2]):
        heap[place] = heap[(place - 1) // 2]
        place = (place - 1) // 2
    heap[place] = lane


@compiled_part
def _pop(state: State) -> int:
    """The earliest request."""
    state.counts[_REQUESTS] -= 1
    heap, left = state.requests, state.counts[_REQUESTS]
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
def play(stream: Stream, state: State) -> None:
    for lane in range(len(state.asked)):
        if state.asked[lane] != UNKNOWN:
            _push(state, lane)
        else:
            _advance(stream, state, lane)
    while state.pending[0] and state.counts[_REQUESTS]:
        lane = _pop(state)
        start = state.asked[lane]
        row, core = state.row[lane], lane // _LANES_PER_CORE
        channel = stream.channel[row]
        service = _cost(stream, SERVICE, row, core)
        writes = stream.queue[row] == _STORE
        if writes != state.writing[channel] and start < state.channel_free[channel]:
            service += _cost(stream, TURN, row, core)
        state.writing[channel] = writes
        state.channel_free[channel] = max(state.channel_free[channel], start) + service
        state.asked[lane] = UNKNOWN
        _retire(stream, state, lane, start, state.channel_free[channel])
        _advance(stream, state, lane)
