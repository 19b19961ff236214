import os
import signal
import subprocess
import sys
from unittest import mock

import pytest

from dszero.cli import main


def run(*command, cwd, seconds=180, succeeds=True, env=None):
    """The output of a command that may start ranks. At the time limit, they all end."""
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=seconds)  # Returns when every rank has closed the pipe.
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        pytest.fail(f"No end after {seconds} s:\n{process.communicate()[0]}")
    assert (process.returncode == 0) == succeeds, output
    return output


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def dszero_here(*arguments):
    """Run a command that starts no ranks, in this process."""
    with mock.patch.object(sys, "argv", ["dszero", *map(str, arguments)]):
        main()
