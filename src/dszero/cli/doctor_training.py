"""`dszero doctor --train`: a table of which features train as DDP does on this machine's devices."""

import importlib.util
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import IO, NamedTuple

import torch

from dszero.cli.doctor_ranks import CAUSE, features
from dszero.cli.terminal import printable
from dszero.launch.failures import LOST_CONTACT
from dszero.zero import native

SECONDS = 240
"""Time limit for all features together, so that the command ends within 5 minutes."""
_SECONDS_PER_FEATURE = 90
_RANK = "from dszero.cli.doctor_ranks import main; main()"


class Row(NamedTuple):
    feature: str
    result: str
    detail: str


def print_table() -> bool:
    """Prints the table, and returns whether every feature that could run agrees with DDP."""
    gpus = torch.cuda.device_count()
    device = torch.device("cuda" if gpus else "cpu")
    count = min(gpus, 2) or 2
    print(f"\nA tiny model against DDP, on {count} {device.type} rank{'s' * (count > 1)}:\n")
    print(f"| {'Feature':<24} | Result | Detail |\n|{'-' * 26}|--------|--------|", flush=True)
    is_well = True
    for feature, result, detail in rows(device, count):
        detail = printable(detail).replace("|", "/")
        print(f"| {feature:<24} | {result:<6} | {detail} |", flush=True)
        is_well &= result != "FAIL"
    return is_well


def rows(device: torch.device, count: int) -> Iterator[Row]:
    deadline = time.monotonic() + SECONDS
    due = []
    skipped = []
    for name, feature in features(device.type == "cuda", "").items():
        if lack := next(filter(None, (_lack(need, device, count) for need in sorted(feature.needs))), None):
            skipped.append(Row(name, "skip", lack))
        else:
            due.append(name)
    while due and time.monotonic() < deadline:  # After a failure, new ranks run the remaining features.
        with closing(_train(list(due), device, count, deadline)) as found:
            for row in found:
                due.remove(row.feature)
                yield row
    yield from (Row(name, "FAIL", f"not reached in {SECONDS} s") for name in due)
    yield from skipped


def _lack(need: str, device: torch.device, count: int) -> str | None:
    if need.endswith("Builder"):
        with suppress(native.BuildError):
            if native.is_built(need, device):
                return None
        return "needs `dszero doctor --build`"
    if need == "transformers":
        return None if importlib.util.find_spec(need) else "needs the `hf` extra"
    has = count > 1 if need == "2 ranks" else device.type == "cuda"
    return None if has else f"needs {'2 GPUs' if need == '2 ranks' else need}"


def _train(names: list[str], device: torch.device, count: int, deadline: float) -> Generator[Row, None, None]:
    """Starts the ranks and yields a row per feature. It stops at the first one that raises, crashes or hangs."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as scope:
        logs = [Path(folder) / f"rank-{rank}.txt" for rank in range(count)]
        ranks = []
        command = [sys.executable, "-c", _RANK, device.type, str(count), folder, *names]
        for rank, log in enumerate(logs):
            output = subprocess.DEVNULL if rank else subprocess.PIPE
            errors = scope.enter_context(log.open("w"))
            process = subprocess.Popen(command, env=_variables(rank), cwd=folder, stdout=output, stderr=errors)
            scope.enter_context(process)
            scope.callback(process.kill)
            ranks.append(process)
        results: queue.Queue[Row | None] = queue.Queue()
        threading.Thread(target=_listen, args=(ranks[0].stdout, results), daemon=True).start()
        for name in names:
            seconds = max(min(_SECONDS_PER_FEATURE, deadline - time.monotonic()), 0)
            try:
                row = results.get(timeout=seconds)
            except queue.Empty:
                yield Row(name, "FAIL", f"no result in {seconds:.0f} s")
                return
            yield row or Row(name, "FAIL", _cause(logs, ranks))
            if row is None:
                return


def _variables(rank: int) -> dict[str, str]:
    """Returns a rank's environment, without the variables of any SLURM, torchrun or MPI job that we run inside."""
    own = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_"))}
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return {**loopback, **own, "LOCAL_RANK": str(rank), "NODE_RANK": "0", "GROUP_RANK": "0"}


def _listen(output: IO[bytes], results: "queue.Queue[Row | None]") -> None:
    for line in output:
        if line.startswith(b'["'):
            name, agrees, detail = json.loads(line)
            results.put(Row(name, "ok" if agrees else "FAIL", detail))
    results.put(None)


def _cause(logs: list[Path], ranks: list["subprocess.Popen[bytes]"]) -> str:
    for rank, process in enumerate(ranks):
        with suppress(subprocess.TimeoutExpired):
            if process.wait(1) < 0:
                return f"rank {rank} was killed by signal {-process.returncode}"
    lines = [line for log in logs for line in log.read_text(errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines if line.startswith(CAUSE)]
    errors.sort(key=lambda line: "RankError" in line or bool(LOST_CONTACT.search(line)))  # Secondary errors go last.
    return [*errors, *lines[-1:], "a rank ended with no message"][0].removeprefix(CAUSE)[:300]
