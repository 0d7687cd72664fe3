"""Spreads a command's work over copies of its process, which have its model and its imports.

That is safe in a command, whose other threads are idle, and may not be in a user's program.
"""

import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from lite_mlu.sweeping.workers import follow_the_parent
from mlu_sim.errors import Error
from mlu_sim.execution.threads import host_threads

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_FORKS = 4  # each takes the memory of a build
_work: Callable[[Any], Any]


def _receive(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    follow_the_parent()


def _do(item: Any) -> Any:
    return _work(item)


def forked_map(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Only the items and the results are pickled."""
    count = min(host_threads(), _MOST_FORKS)
    if count == 1 or sys.platform != "linux":
        return list(map(work, items))
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(count, context, initializer=_receive, initargs=(work,))
    try:
        return list(pool.map(_do, items))
    except BrokenProcessPool:
        raise Error("A worker died, perhaps for want of memory. Try LITE_MLU_THREADS=1.") from None
    finally:
        pool.shutdown(cancel_futures=True)
