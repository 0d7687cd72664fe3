"""Carries out an exchange for all cards at once."""

import functools
from collections.abc import Sequence

import numpy as np

from mlu_sim import isa
from mlu_sim.dtypes import Array
from mlu_sim.execution.card import Meeting
from mlu_sim.formula import register_of

_COMBINE = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def carry_out(meetings: Sequence[Meeting]) -> None:
    """There is one for each card, in order."""
    exchange = meetings[0].exchange
    results = sources = np.stack([meeting.source for meeting in meetings])
    if isinstance(exchange, isa.Collective):
        results = _collected(sources, exchange).reshape(len(meetings), -1)
    for meeting, result in zip(meetings, results, strict=True):
        meeting.out[...] = result.reshape(meeting.out.shape)


def _collected(sources: Array, exchange: isa.Collective) -> Array:
    """As [group, receiver, neighbouring group, ...]."""
    count, spacing = exchange.cards, exchange.spacing
    groups = len(sources) // (count * spacing)
    sent = sources.reshape(groups, count, spacing, count if exchange.scatters else 1, -1)
    arrived = sent.transpose(0, 3, 2, 1, 4)  # the senders come after the receivers
    if exchange.reduces:
        terms = np.moveaxis(arrived, 3, 0).astype(register_of(sources.dtype))
        with np.errstate(all="ignore"):
            arrived = functools.reduce(_COMBINE[exchange.kind], terms).astype(sources.dtype)
    return np.broadcast_to(arrived, (groups, count, *arrived.shape[2:]))
