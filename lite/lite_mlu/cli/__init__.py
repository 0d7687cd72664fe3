"""The `lite-mlu` command. Nothing heavy is imported until a command runs."""

import io
import sys

from lite_mlu.cli.commands import app
from lite_mlu.cli.progress import note, showing_progress
from mlu_sim import Error


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # names and units need not be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with showing_progress():
            app()
    except Error as refusal:
        note(f"lite-mlu: {refusal}")
        sys.exit(1)
    except MemoryError as shortage:
        note(f"lite-mlu: This machine has too little memory for that. {shortage}")
        sys.exit(1)
