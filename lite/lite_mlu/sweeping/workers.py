"""Spreads points over this machine's cores or a Dask cluster, and yields rows as they finish."""

import multiprocessing
import signal
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from lite_mlu.sweeping.points import Row, evaluate_archived
from mlu_sim.errors import Error

_archive = b""


def _receive(archive: bytes) -> None:
    global _archive
    _archive = archive
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C


def _evaluate(settings: dict[str, Any]) -> Row:
    return evaluate_archived(settings, _archive)


def on_processes(
    points: Sequence[dict[str, Any]], archive: bytes, jobs: int
) -> Generator[Row, None, None]:
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, context, initializer=_receive, initargs=(archive,))
    try:
        for future in as_completed([pool.submit(_evaluate, point) for point in points]):
            yield future.result()
    except BrokenProcessPool:
        raise Error(
            "A worker of the sweep died. Run it again to resume. A script that calls sweep() "
            "needs an `if __name__ == '__main__':` guard, or jobs=1."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def on_cluster(
    points: Sequence[dict[str, Any]], archive: bytes, address: str
) -> Generator[Row, None, None]:
    try:
        import distributed
    except ImportError:
        raise Error(
            "A sweep on a cluster needs Dask: install lite-mlu with its `dask` extra."
        ) from None
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as fault:
        raise Error(f"Cannot reach the Dask scheduler at {address}: {fault}") from None
    with client:
        # As a task, the scheduler can give it out again when the worker that held it dies.
        shared = client.submit(bytes, archive, pure=False)
        futures = {
            client.submit(evaluate_archived, point, shared, pure=False): point for point in points
        }
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                yield future.result()
            except distributed.KilledWorker:
                yield Row(futures[future], error="Each worker that took this point died.")
            except (OSError, ImportError, distributed.CancelledError) as fault:
                raise Error(f"The cluster at {address} failed: {fault!r}") from None
