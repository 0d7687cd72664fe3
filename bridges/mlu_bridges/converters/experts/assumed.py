"""The routing that an estimate assumes, since it has no data."""

import functools

import numpy as np

from mlu_sim.dtypes import Array

_DRAWS = 512


@functools.lru_cache(maxsize=64)
def rows_by_expert(tokens: int, per_token: int, experts: int, skew: float) -> Array:
    """A typical step: the n-th busiest expert has the rows that the n-th has on average."""
    random = np.random.default_rng(0)
    draws = random.binomial(tokens, _chances(per_token, experts, skew), (_DRAWS, experts))
    means = np.sort(draws).mean(0)
    total = tokens * per_token
    counts = np.floor(means * min(total / means.sum(), 1)).astype(int)
    while (lacking := total - counts.sum()) > 0:
        neediest = np.argsort(np.where(counts < tokens, counts - means, np.inf))
        counts[neediest[: min(lacking, (counts < tokens).sum())]] += 1
    return random.permutation(counts)


def _chances(per_token: int, experts: int, skew: float) -> Array:
    """That a token meets each expert. The n-th likeliest has n ** -skew of the first's."""
    shares = np.arange(1.0, experts + 1) ** -skew
    chances = np.ones(experts)
    for certain in range(per_token):  # no token meets an expert twice
        rest = shares[certain:]
        chances[certain:] = np.minimum(rest / rest.sum() * (per_token - certain), 1)
        if chances[certain] < 1:
            break
    return chances
