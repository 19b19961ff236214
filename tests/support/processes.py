"""Jobs that a test starts, signals and waits for."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Started:
    def __init__(self, command, folder, env):
        self._log = Path(folder) / f"output-{time.monotonic_ns()}.txt"
        self._mark = {"DSZERO_TEST_JOB": str(self._log)}
        with self._log.open("w") as log:
            variables = {**os.environ, **ON_THE_CPU, **self._mark, **env}
            self.process = subprocess.Popen(list(map(str, command)), cwd=folder, env=variables, stdout=log, stderr=log)

    @property
    def output(self):
        return self._log.read_text()

    def survivors(self):
        """All that descends from the command, whatever session it has moved to."""
        found = psutil.process_iter(["environ"])
        return [each for each in found if self._mark.items() <= (each.info["environ"] or {}).items()]

    def until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"Not after {seconds} s:\n{self.output}"
            time.sleep(0.1)

    def status(self, seconds=180):
        """Once it has ended, and left no process behind."""
        self.until(lambda: self.process.poll() is not None, seconds)
        self.until(lambda: not self.survivors(), 2)
        return self.process.returncode


@contextmanager
def started(*command, cwd, env=None):
    job = Started(command, cwd, env or {})
    try:
        yield job
    finally:
        for process in job.survivors():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        job.process.wait()


def finished(*arguments, cwd, env=None, status=0, seconds=240):
    """The output of Python with these arguments."""
    with started(sys.executable, *arguments, cwd=cwd, env=env) as job:
        assert job.status(seconds) == status, job.output
        return job.output
