"""The `lite-mlu` command. Nothing heavy is imported until a command runs."""

import atexit
import errno
import gc
import io
import os
import signal
import sys

from lite_mlu.cli.commands import app
from lite_mlu.cli.progress import note, showing_progress
from mlu_sim import Error
from mlu_sim.sources import protecting_sources

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # imports alone would cause a dozen full ones


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or Python would go through every object on its way out
    if isinstance(sys.stdout, io.TextIOWrapper):  # names and units need not be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so as to clean up
    try:
        with showing_progress(), protecting_sources():
            try:
                app()
            finally:
                sys.stdout.flush()
    except OSError as fault:
        if fault.filename:
            raise
        if fault.errno != errno.EPIPE:
            note(f"lite-mlu: Cannot write its output: {fault.strerror}.")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        sys.exit(1)
    except Error as refusal:
        note(f"lite-mlu: {refusal}")
        sys.exit(1)
    except MemoryError as shortage:
        note(f"lite-mlu: This machine has too little memory for that. {shortage}")
        sys.exit(1)
