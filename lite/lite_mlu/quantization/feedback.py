"""Rounds weights one term at a time, and lets later terms make up for the error so far."""

from typing import NamedTuple

import numpy as np

from lite_mlu.quantization.moments import Moments
from mlu_sim.dtypes import FLOAT32, Array

_LEAST_DAMPING = 0.01
_QUIET_SHARE = 0.01  # of the mean variance, which each term is taken to have besides its own
_TERMS_AT_ONCE = 64


class _Factored(NamedTuple):
    """A covariance as U D U', where U is upper triangular with ones on its diagonal."""

    upper: Array
    diagonal: Array


def _damped(moments: Moments, number: int) -> Array:
    """The fewer the samples, the less their correlations are trusted."""
    covariances = moments.covariances(number)
    terms = covariances.shape[1]
    squares = moments.means[:, moments.blocks[number]] ** 2
    variances = np.einsum("gkk->gk", covariances)
    floor = 1e-6 * (abs(variances) + squares).mean(1, keepdims=True) + 1e-4 * squares + 1e-30
    variances += abs(variances) * (_LEAST_DAMPING + terms / moments.count) + floor
    return covariances


def _factored(covariances: Array) -> _Factored:
    upper = np.linalg.cholesky(covariances[:, ::-1, ::-1])[:, ::-1, ::-1]
    roots = np.einsum("gkk->gk", upper)
    return _Factored((upper / roots[:, None]).astype(FLOAT32), roots**2)


def surprises(moments: Moments) -> Array:
    """[group, term]: the variance of each term that the later ones cannot make up for."""
    blocks = (_factored(_damped(moments, i)).diagonal for i in range(len(moments.blocks)))
    return np.concatenate(list(blocks), 1)


def rounded(
    ideal: Array, steps: Array, limits: tuple[int, int], moments: Moments, factors: Array
) -> Array:
    """Codes for `ideal`, [group, output, term], whose terms were divided by `factors`."""
    codes = np.empty_like(ideal)
    steps = np.broadcast_to(steps, ideal.shape)
    for number, block in enumerate(moments.blocks):
        own = factors[..., block]
        covariances = _damped(moments, number) / (own * own.mT)
        # A term that hardly varied would take on any error, and spill it when other data stirs it.
        variances = np.einsum("gkk->gk", covariances)
        variances += _QUIET_SHARE * variances.mean(1, keepdims=True)
        order = np.argsort(-np.einsum("gkk->k", covariances), kind="stable")  # the weightiest first
        upper = _factored(covariances[:, order][:, :, order]).upper
        terms = order + block.start
        codes[..., terms] = _in_turn(ideal.mT[:, terms], steps.mT[:, terms], limits, upper).mT
    return codes


def _in_turn(ideal: Array, steps: Array, limits: tuple[int, int], upper: Array) -> Array:
    """All are [group, term, output]."""
    codes, errors = np.empty_like(ideal), np.empty_like(ideal)
    feedback = np.ascontiguousarray(upper.mT)
    for start in range(0, ideal.shape[1], _TERMS_AT_ONCE):
        batch = slice(start, start + _TERMS_AT_ONCE)
        aims = ideal[:, batch] + feedback[:, batch, :start] @ errors[:, :start]
        for k in range(ideal.shape[1])[batch]:
            aim = aims[:, k - start] + (feedback[:, k, None, start:k] @ errors[:, start:k])[:, 0]
            codes[:, k] = np.rint(aim / steps[:, k]).clip(*limits)
            errors[:, k] = ideal[:, k] - codes[:, k] * steps[:, k]
    return codes
