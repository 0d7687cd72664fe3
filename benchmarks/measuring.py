"""What the benchmarks share."""

import json
import multiprocessing
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent.resolve()
Table = Iterator[Sequence[object]]  # the headings, then the rows


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(*sides: Callable[[], object], rounds: int = 15) -> list[float]:
    """The best time of each side, in turns."""
    times = [[seconds(side) for side in sides] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def ms(value: float) -> str:
    return f"{value * 1e3:,.{int(value < 0.1)}f} ms"


def in_a_new_process(function: Callable[..., Any], *args: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def forget_tilings(cache: str) -> None:
    for tilings in Path(cache).glob("tilings_*"):
        tilings.unlink()


def peer(script: str, requirements: Sequence[str], *args: object) -> dict[str, float]:
    """Run a peer in an environment of its own."""
    words = [
        "uv",
        "run",
        "--quiet",
        "--isolated",
        "--no-project",
        *(f"--with={r}" for r in requirements),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        command = [*words, "python", str(HERE / "peers" / script), *map(str, args)]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=True)
    return dict(json.loads(done.stdout.splitlines()[-1]))
