"""Spreads points over this machine's cores or a Dask cluster, and yields rows as they finish."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeAlias

from lite_mlu.sweeping.points import Point, Row, evaluate_archived
from mlu_sim.errors import Error

Finished: TypeAlias = Iterator[tuple[Point, Row]]
Workers: TypeAlias = Callable[[Sequence[Point]], Finished]

SECONDS_WITHOUT_WORKERS = 30  # a cluster may be restarting them
_POLL_SECONDS = 0.05
_log = logging.getLogger(__name__)
_archives: Sequence[bytes] = ()


def _receive(archives: Sequence[bytes]) -> None:
    global _archives
    _archives = archives
    follow_the_parent()


def follow_the_parent() -> None:
    """A worker leaves Ctrl-C to it, and does not outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _evaluate(point: Point) -> Row:
    return evaluate_archived(point, _archives)


@contextlib.contextmanager
def on_processes(archives: Sequence[bytes], jobs: int) -> Iterator[Workers]:
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, context, initializer=_receive, initargs=(archives,))

    def evaluated(points: Sequence[Point]) -> Finished:
        futures = {pool.submit(_evaluate, point): point for point in points}
        return ((futures[future], future.result()) for future in as_completed(futures))

    try:
        yield evaluated
    except BrokenProcessPool:
        raise Error(
            "A worker died. Run it again to resume. A script that calls sweep() or search() "
            "needs an `if __name__ == '__main__':` guard, or jobs=1."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def on_cluster(archives: Sequence[bytes], address: str) -> Iterator[Workers]:
    try:
        import distributed
    except ImportError:
        raise Error("A cluster needs Dask: install lite-mlu with its `dask` extra.") from None
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as fault:
        raise Error(f"Cannot reach the Dask scheduler at {address}: {fault}") from None

    def evaluated(points: Sequence[Point]) -> Finished:
        futures = {
            client.submit(evaluate_archived, point, shared, pure=False): point for point in points
        }
        finishing = distributed.as_completed(futures, loop=client.loop)
        for _ in futures:
            _await_result(finishing, client, address)
            future = next(finishing)
            point = futures[future]
            try:
                yield point, future.result()
            except distributed.KilledWorker:
                yield point, Row(point.settings, error="Each worker that took this point died.")
            except (OSError, ImportError, distributed.CancelledError) as fault:
                raise Error(f"The cluster at {address} failed: {fault!r}") from None

    with client:
        # As a task, the scheduler can give it out again when the worker that held it dies.
        shared = client.submit(tuple, archives, pure=False)
        yield evaluated


def _await_result(finishing: Any, client: Any, address: str) -> None:
    last_seen = time.monotonic()
    while not finishing.has_ready():
        time.sleep(_POLL_SECONDS)
        if client.nthreads():
            last_seen = time.monotonic()
            continue
        _log.info("Waiting for a worker at %s", address)
        if time.monotonic() - last_seen > SECONDS_WITHOUT_WORKERS:
            raise Error(
                f"The cluster at {address} has had no worker for {SECONDS_WITHOUT_WORKERS} s. "
                "Start one, and run it again to resume."
            )
