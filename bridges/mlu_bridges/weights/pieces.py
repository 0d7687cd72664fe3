"""Works through a large weight in pieces, so that its temporary copies stay in the cache."""

from collections.abc import Callable

import numpy as np

from mlu_sim.dtypes import Array

_ELEMENTS_AT_ONCE = 1 << 17


def by_rows(compute: Callable[..., Array]) -> Callable[..., Array]:
    """For a function that treats each position along the first axis by itself."""

    def in_pieces(first: Array, *others: Array) -> Array:
        if first.ndim < 2 or first.size <= _ELEMENTS_AT_ONCE:
            return compute(first, *others)
        step = max(_ELEMENTS_AT_ONCE // first[0].size, 1)
        result = None
        for rows in (slice(start, start + step) for start in range(0, len(first), step)):
            piece = compute(first[rows], *(own[rows] if len(own) > 1 else own for own in others))
            if result is None:
                result = np.empty((len(first), *piece.shape[1:]), piece.dtype)
            result[rows] = piece
        return np.asarray(result)

    return in_pieces
