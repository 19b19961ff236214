"""Checks that this machine has the build tools for compiled training. Each function yields error messages."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from dszero.zero.runtime import import_deepspeed


def inductor_problems(device: torch.device) -> Iterator[str]:
    variable, names = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", ("g++",))
    wanted = [os.environ[variable]] if variable in os.environ else names
    if not any(map(shutil.which, wanted)):
        yield (
            f"compile.backend='inductor' needs a {'C' if variable == 'CC' else 'C++'} compiler, and {wanted[0]} is not "
            f"there. Install g++, or name a compiler in {variable}, or set compile.backend='aot_eager'."
        )


def native_problems(cuda_home: str | None, include_folders: list[str]) -> Iterator[str]:
    start = "compile.method='deepcompile' builds its CUDA ops, and"
    end = "or set compile.method='torch'."
    if cuda_home is None or not (Path(cuda_home) / "bin" / "nvcc").exists():
        yield f"{start} there is no nvcc. Install the CUDA toolkit of torch's version and set CUDA_HOME, {end}"
    if not any((Path(folder) / "nccl.h").exists() for folder in include_folders):
        yield f"{start} there is no nccl.h. Install libnccl-dev or add its folder to CPATH, {end}"


def deepcompile_problems(device: torch.device, backend: str) -> Iterator[str]:
    if device.type != "cuda":
        return
    if backend != "nccl":
        yield f"compile.method='deepcompile' talks over NCCL on GPUs, not over {backend}. Give each rank its own GPU."
    import_deepspeed(device)
    from deepspeed.git_version_info import installed_ops
    from deepspeed.ops.op_builder.dc import DeepCompileBuilder
    from torch.utils.cpp_extension import CUDA_HOME

    if not installed_ops.get("dc"):
        searched = [each for name in ("CPATH", "CPLUS_INCLUDE_PATH") for each in os.getenv(name, "").split(os.pathsep)]
        own = DeepCompileBuilder().include_paths() if CUDA_HOME else []
        yield from native_problems(CUDA_HOME, [*own, *filter(None, searched), "/usr/include", "/usr/local/include"])
