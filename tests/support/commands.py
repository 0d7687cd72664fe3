"""Runs the command line in this process."""

import contextlib
import io
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from lite_mlu.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def lite_mlu_command(*words, status=0):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["lite-mlu", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as exited,
    ):
        main()
    assert exited.value.code == status, err.getvalue()
    return Outcome(status, out.getvalue(), err.getvalue())
