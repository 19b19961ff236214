"""Opens a checkpoint of either format."""

from contextlib import suppress

from lightning.pytorch.plugins import CheckpointIO

from dszero.checkpoint import sharded_reader
from dszero.checkpoint.full import AtomicCheckpointIO
from dszero.checkpoint.storage import Location, PathLike, explained
from dszero.checkpoint.tree import Checkpoint
from dszero.errors import CheckpointError


def is_folder(path: PathLike) -> bool:
    with suppress(ValueError):  # A protocol that only the user's plugin knows.
        return Location.of(path).is_folder()
    return False


def read_checkpoint(path: PathLike, weights_only: bool | None = True, plugin: CheckpointIO | None = None) -> Checkpoint:
    """Lightning's dict, from a `full` file or a `sharded` folder. Large tensors are read when they are used."""
    with explained("load", path):
        if is_folder(path) and (plugin is None or sharded_reader.is_sharded(Location.of(path))):
            checkpoint = sharded_reader.read(Location.of(path), weights_only)
        else:
            checkpoint = (plugin or AtomicCheckpointIO()).load_checkpoint(path, weights_only=weights_only)
    if not isinstance(checkpoint, dict) or "pytorch-lightning_version" not in checkpoint:
        raise CheckpointError(f"Cannot load the checkpoint {path}: it was not saved by a Lightning Trainer.")
    return checkpoint
