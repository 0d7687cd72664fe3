"""What each format does to values, in plain NumPy. Sums run along the last axis."""

import ml_dtypes
import numpy as np

BFLOAT16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
ALL_FORMATS = {"matrix.rate.float8": 2, "matrix.rate.mxfp4": 4, "matrix.sparse_speedup": 2}


def in_groups(x, size, change):
    padded = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % size)])
    changed = change(padded.reshape(*x.shape[:-1], -1, size))
    return changed.reshape(padded.shape)[..., : x.shape[-1]].astype(np.float32)


def mxfp4(x):
    def change(blocks):
        _, exponents = np.frexp(np.abs(blocks).max(-1, keepdims=True))
        scales = np.exp2(np.maximum(exponents - 3.0, -127))
        return np.clip(blocks / scales, -6, 6).astype(E2M1).astype(np.float64) * scales

    return in_groups(x, 32, change)


def int4(x):
    def change(blocks):
        peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
        steps = (peaks / -8).astype(np.float16).astype(np.float32)
        return np.rint(blocks / np.where(steps, steps, 1)).clip(-8, 7) * steps

    return in_groups(x, 32, change)


def by_row(x, top, round_codes, scale_type=np.float32):
    steps = np.abs(x).max(-1, keepdims=True) / np.float32(top)
    steps = np.where(steps, steps, 1).astype(scale_type).astype(np.float32)
    return round_codes(np.clip(x / steps, -top - (top == 127), top)).astype(np.float32) * steps


def int8(x, scale_type=np.float32):
    return by_row(x, 127, np.rint, scale_type)


def int16(x):
    return by_row(x, 32767, np.rint)


def float8(x, scale_type=np.float32):
    return by_row(x, 448, lambda codes: codes.astype(E4M3), scale_type)


def bfloat16(x):
    return x.astype(BFLOAT16).astype(np.float32)


def two_of_four(x):
    def change(fours):
        ranks = np.argsort(np.argsort(-np.abs(fours), kind="stable"))
        return np.where(ranks < 2, fours, 0)

    return in_groups(x, 4, change)


ROUNDINGS = {own.__name__: own for own in (mxfp4, int4, int8, int16, float8, bfloat16)}
ROUNDINGS["model"] = np.asarray
