"""`dszero doctor`: checks which of dszero's dependencies this machine has, and says how to get the rest."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from dszero.cli import doctor_training
from dszero.config.memory import format_bytes
from dszero.zero import native

TESTED = {"torch": "2.13.0", "lightning": "2.6.6", "deepspeed": "0.20.3", "hydra-core": "1.3.8", "omegaconf": "2.3.1"}
_OPS = {"CPUAdamBuilder": "a faster step on the host", "AsyncIOBuilder": "nvme offload"}
_SECONDS_TO_MEET = 60
_RANK = """
import sys, torch, torch.distributed as dist
backend, rank, store = sys.argv[1], int(sys.argv[2]), sys.argv[3]
dist.init_process_group(backend, store=dist.FileStore(store, 2), rank=rank, world_size=2)
for group, device in [(None, f"cuda:{rank}" if backend == "nccl" else "cpu"), (dist.new_group(backend="gloo"), "cpu")]:
    dist.all_reduce(total := torch.tensor([rank + 1.0], device=device), group=group)
    assert total.item() == 3, f"1 + 2 came to {total.item()}"
dist.destroy_process_group()
"""


class Finding(NamedTuple):
    subject: str
    text: str
    fix: str | None = None
    is_fatal: bool = False
    """Whether the problem fails the check. If false, it affects only some features."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--build", action="store_true", help="build the native ops now, which takes minutes")
    parser.add_argument("--train", action="store_true", help="train a tiny model with each feature, against DDP")
    parser.set_defaults(run=main)


def main(arguments: argparse.Namespace) -> None:
    has_failed = False
    for check in (_versions(), _devices(), _toolchain(), _native_ops(arguments.build), _collective()):
        for subject, text, fix, is_fatal in check:
            print(f"{'FAIL' if is_fatal else 'warn' if fix else 'ok':<6}{subject:<12}{text}", flush=True)
            if fix:
                print(f"{'':<18}Fix: {fix}")
            has_failed |= is_fatal
    if arguments.train and not has_failed:
        has_failed = not doctor_training.print_table()
    sys.exit(int(has_failed))


def _versions() -> Iterator[Finding]:
    allowed = {each.name: each.specifier for each in map(Requirement, metadata.requires("dszero") or ())}
    for name, tested in TESTED.items():
        fix = f"pip install {name}=={tested}"
        names = (name, "pytorch-lightning") if name == "lightning" else (name,)
        found = next((each.version for known in names for each in metadata.distributions(name=known)), None)
        if found is None or not allowed[name].contains(found, prereleases=True):
            yield Finding(name, f"{found or 'missing'}, but dszero needs {allowed[name]}", fix, is_fatal=True)
        elif found.partition("+")[0] != tested:
            yield Finding(name, f"{found}, where the tests ran on {tested}", f"if something goes wrong, {fix}")
        else:
            yield Finding(name, found)


def _devices() -> Iterator[Finding]:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    if gpus:
        yield Finding("devices", ", ".join(f"{gpu.name} ({format_bytes(gpu.total_memory)})" for gpu in gpus))
    elif shutil.which("nvidia-smi"):
        fix = "check nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build of torch"
        yield Finding("devices", "there is an NVIDIA driver, but torch sees no GPU", fix)
    else:
        yield Finding("devices", f"no GPU; {os.cpu_count()} CPU cores")
    needed = ["nccl", "gloo"] if gpus else ["gloo"]
    if missing := [name for name in needed if not dist.is_backend_available(name)]:
        yield Finding("backend", f"torch lacks {missing[0]}", "install torch's own build for Linux", is_fatal=True)
    else:
        yield Finding("backend", " and ".join(needed))


def _toolchain() -> Iterator[Finding]:
    from torch.utils.cpp_extension import CUDA_HOME, get_cxx_compiler

    if not (compiler := shutil.which(get_cxx_compiler())):
        text = f"no {get_cxx_compiler()}, which native ops and Inductor need"
        yield Finding("compiler", text, "install g++, or name one in CXX")
        yield Finding("libaio", "cannot be checked without a compiler", "install g++ and libaio-dev for nvme offload")
        return
    yield Finding("compiler", compiler)
    if torch.cuda.is_available():
        fix = None if CUDA_HOME else f"install the CUDA {torch.version.cuda} toolkit, and set CUDA_HOME"
        yield Finding("nvcc", CUDA_HOME or "missing, which DeepCompile and native ops need", fix)
    with tempfile.TemporaryDirectory() as folder:
        program = b"#include <libaio.h>\nint main() { return io_destroy(0); }"
        command = [compiler, "-x", "c++", "-", "-laio", "-o", f"{folder}/probe"]
        links = subprocess.run(command, input=program, capture_output=True).returncode == 0
    fix = None if links else "install libaio-dev, or libaio-devel"
    yield Finding("libaio", "found" if links else "missing, which nvme offload needs", fix)


def _native_ops(build: bool) -> Iterator[Finding]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for builder, purpose in (_OPS | ({"DeepCompileBuilder": "DeepCompile"} if device.type == "cuda" else {})).items():
        name = f"{builder.removesuffix('Builder')}, for {purpose}"
        try:
            if build:
                native.load_op(builder, device)
            state = "built" if native.is_built(builder, device) else "not built yet; `dszero doctor --build` does that"
            yield Finding("native op", f"{name}: {state}")
        except native.BuildError as error:
            yield Finding("native op", f"{name}: {error}", "fix that, then run `dszero doctor --build`", build)
        except Exception as error:  # DeepSpeed's import raises errors of many kinds.
            fix = f"pip install --force-reinstall --no-deps deepspeed=={TESTED['deepspeed']}"
            yield Finding("deepspeed", f"does not import: {type(error).__name__}: {error}", fix, is_fatal=True)
            return


def _collective() -> Iterator[Finding]:
    backend = "nccl" if torch.cuda.device_count() >= 2 else "gloo"
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **os.environ}
    with tempfile.TemporaryDirectory() as folder:
        commands = ([sys.executable, "-c", _RANK, backend, str(rank), f"{folder}/store"] for rank in range(2))
        started = [subprocess.Popen(each, env=variables, stderr=subprocess.PIPE, text=True) for each in commands]
        try:
            outputs = [process.communicate(timeout=_SECONDS_TO_MEET)[1] for process in started]
            failed = (text for text, process in zip(outputs, started, strict=True) if process.returncode)
            problem = next((text.strip().rpartition("\n")[2] or "a rank was killed" for text in failed), None)
        except subprocess.TimeoutExpired:
            problem = f"no answer in {_SECONDS_TO_MEET} s"
        finally:
            for process in started:
                process.kill()
                process.wait()
    if problem is None:
        yield Finding("collective", f"2 ranks add up over {backend}")
    else:
        fix = "set GLOO_SOCKET_IFNAME to a network interface that `ip link` lists"
        fix += ". For NCCL, set NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1" * (backend == "nccl")
        yield Finding("collective", f"2 ranks over {backend}: {problem}", fix, is_fatal=True)
