"""Distinct rows of a table. `np.unique` is slow along an axis."""

import numpy as np

from mlu_sim.dtypes import Array


def distinct_rows(rows: Array) -> tuple[Array, Array]:
    """Where each distinct row first stands, in their order, and which of them each row is."""
    order = np.lexsort(rows.T[::-1]) if rows.shape[1] else np.arange(len(rows))
    ordered = rows[order]
    is_new = np.ones(len(rows), bool)
    is_new[1:] = (ordered[1:] != ordered[:-1]).any(1)
    which = np.empty(len(rows), np.int64)
    which[order] = np.cumsum(is_new) - 1
    return order[is_new], which
