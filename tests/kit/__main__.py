"""`make gpu-kit`: packs the project, and the wheels that it needs beside torch, for a GPU machine with no network."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
WANTED = ["dszero[hf]", "hypothesis", "jsonargparse[signatures]", "peft", "pytest", "pytest-timeout", "pytest-xdist"]
WITHOUT_WHEELS = {"antlr4-python3-runtime", "deepspeed"}
"""Their wheels are built here, and hold only Python."""
PROJECT = ["README.md", "pyproject.toml", "constraints.txt", "configs", "docs", "examples", "src", "tests"]


def closure(requirements, python):
    """The installed version of each package that they need."""
    versions, seen, due = {}, set(), list(map(Requirement, requirements))
    while due:
        requirement = due.pop()
        name = canonicalize_name(requirement.name)
        versions[name] = metadata.version(name)
        for extra in {(name, extra) for extra in ("", *requirement.extras)} - seen:
            seen.add(extra)
            needs, machine = (
                map(Requirement, metadata.requires(name) or ()),
                {"extra": extra[1], "python_version": python},
            )
            due += [each for each in needs if not each.marker or each.marker.evaluate(machine)]
    return versions


def pack(target, python, machine, omitted):
    present = {*closure(["torch"], python), *map(canonicalize_name, omitted), "dszero"}
    # The machine's torch may have come with older versions of these.
    present -= {"fsspec", "typing-extensions"} - set(omitted)
    pins = {name: f"{name}=={version}" for name, version in closure(WANTED, python).items() if name not in present}
    with tempfile.TemporaryDirectory() as folder:
        kit = Path(folder) / "gpu-kit"
        kit.mkdir()
        for name in PROJECT:
            if (ROOT / name).is_dir():
                leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
                shutil.copytree(ROOT / name, kit / name, symlinks=True, ignore=leftovers)
            else:
                shutil.copy(ROOT / name, kit)
        shutil.copy(Path(__file__).with_name("run"), kit)
        platforms = [f"--platform=manylinux_2_{minor}_{machine}" for minor in range(5, 35)]
        platforms += [f"--platform=manylinux2014_{machine}", f"--python-version={python}", "--only-binary=:all:"]
        pip("download", "--dest", kit / "wheels", *platforms, *(pins[name] for name in pins.keys() - WITHOUT_WHEELS))
        project = shutil.copytree(kit, Path(folder) / "project", symlinks=True, ignore=shutil.ignore_patterns("wheels"))
        pip("wheel", "--wheel-dir", kit / "wheels", project, *(pins[name] for name in pins.keys() & WITHOUT_WHEELS))
        target.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(target, "w:gz", compresslevel=1) as archive:
            archive.add(kit, kit.name)


def pip(command, *arguments):
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *map(str, arguments)], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="make gpu-kit", description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version (default: 3.12)")
    parser.add_argument("--machine", default="x86_64", help="its architecture (default: x86_64)")
    parser.add_argument("--without", nargs="*", default=[], metavar="PACKAGE", help="packages that it has already")
    parser.add_argument("--output", type=Path, default=ROOT / "dist/gpu-kit.tar.gz")
    options = parser.parse_args()
    pack(options.output, options.python, options.machine, options.without)
    print(f"Wrote {options.output} ({options.output.stat().st_size / 2**20:.0f} MiB). Unpack it, and run gpu-kit/run.")
