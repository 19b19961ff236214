"""Writes, replaces and removes files and folders atomically, on any fsspec filesystem."""

import os
import pickle
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from dszero.errors import CheckpointError, CheckpointNotFoundError, DSZeroError

FORMAT_FILE = "format.json"
"""Name of the file that marks a folder as a sharded checkpoint."""

PathLike = str | Path


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str

    @classmethod
    def of(cls, path: PathLike) -> "Location":
        return cls(*url_to_fs(os.fspath(path)))

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_link(self) -> bool:
        return self.is_local and Path(self.path).is_symlink()

    @property
    def parent(self) -> "Location":
        return Location(self.fs, posixpath.dirname(self.path))

    def exists(self) -> bool:
        return self.is_link or self.fs.exists(self.path)

    def is_folder(self) -> bool:
        return self.fs.isdir(self.path) and not self.fs.isfile(self.path)

    def sizes(self) -> dict[str, int]:
        """Returns the size of each entry in this folder."""
        self.fs.invalidate_cache(self.path)
        entries = self.fs.ls(os.path.realpath(self.path) if self.is_local else self.path, detail=True)
        return {posixpath.basename(entry["name"]): entry["size"] for entry in entries}

    def hidden(self, purpose: str) -> "Location":
        """Returns a hidden sibling path, which Lightning does not mistake for a checkpoint."""
        return self.parent / f".{posixpath.basename(self.path)}.{purpose}"


@contextmanager
def explained(action: str, path: Any) -> Iterator[None]:
    """Converts any error from storage, a plugin or a damaged file into a `CheckpointError` that ranks can share."""
    try:
        yield
    except DSZeroError:
        raise
    except Exception as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch hides a full disk.
        detail = f"{type(cause).__name__}: {cause}"
        if isinstance(error, pickle.UnpicklingError) and (refused := re.search(r"GLOBAL (\S+)", detail)):
            detail = (
                f"it holds Python objects, whose loading could run code ({refused[1]}). If you trust the file, pass "
                "weights_only=False, or --trust on the command line."
            )
        kind = CheckpointNotFoundError if action == "load" and isinstance(error, FileNotFoundError) else CheckpointError
        raise kind(f"Cannot {action} the checkpoint {path}: {detail}") from error


def require_replaceable(target: Location) -> None:
    """Raises unless `target` is safe to replace. A folder that is not our checkpoint may be someone's data."""
    if target.is_folder() and not target.is_link and (names := target.sizes()) and FORMAT_FILE not in names:
        raise CheckpointError(
            f"Cannot save the checkpoint {target}: it is a folder with other files. Choose another path."
        )


@contextmanager
def writing(target: Location) -> Iterator[IO[bytes]]:
    """Yields a stream whose contents replace `target` once they are completely written."""
    require_replaceable(target)
    target.fs.makedirs(target.parent.path, exist_ok=True)
    partial = target.hidden("partial")
    delete(partial)
    try:
        with target.fs.open(partial.path, "wb") as stream:
            yield stream
            if target.is_local:
                stream.flush()
                os.fsync(stream.fileno())
        move_over(partial, target)
    except BaseException:
        with suppress(OSError):
            delete(partial)
        raise


def move_over(source: Location, target: Location) -> None:
    # A rename cannot overwrite a folder or put one over a file. Move the old one to a name that "last" still finds.
    name = PurePosixPath(target.path)
    aside = target.parent / f"{name.stem}-previous{name.suffix}"
    steps_aside = target.exists() and (source.is_folder() or (target.is_folder() and not target.is_link))
    while steps_aside and aside.exists():
        aside = target.parent / f"{PurePosixPath(aside.path).stem}-previous{name.suffix}"
    if steps_aside:
        _rename(target, aside)
    _rename(source, target)
    if steps_aside:
        remove(aside)


def remove(target: Location) -> None:
    """Removes a checkpoint. A folder is renamed first, so that a half-deleted one is never taken for a checkpoint."""
    if target.is_local and target.is_folder():
        doomed = target.hidden("removed")
        delete(doomed)
        _rename(target, doomed)
        target = doomed
    delete(target)


def delete(target: Location) -> None:
    if target.is_link:
        Path(target.path).unlink()
    elif target.is_folder():
        for name in target.sizes():  # One by one: fsspec's `rm` reads `[` and `*` in a name as a pattern.
            delete(target / name)
        with suppress(FileNotFoundError):  # Object stores have no folders.
            target.fs.rmdir(target.path)
    elif target.exists():
        target.fs.rm_file(target.path)


def _rename(source: Location, target: Location) -> None:
    if not target.is_local:
        pairs = (
            [(source / name, target / name) for name in source.sizes()] if source.is_folder() else [(source, target)]
        )
        for old, new in pairs:
            source.fs.cp_file(old.path, new.path)
        delete(source)
        return
    Path(source.path).replace(target.path)
    folder = os.open(target.parent.path, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network filesystems cannot sync a folder.
            os.fsync(folder)
    finally:
        os.close(folder)
