"""Reads the `sharded` format, which `docs/checkpoints.md` describes, without running any code from it."""

import functools
import io
import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import Metadata
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.utils import _create_file_view

from dszero.checkpoint import tree
from dszero.checkpoint.storage import FORMAT_FILE, Location, explained
from dszero.checkpoint.stored import Piece, StoredTensor
from dszero.checkpoint.tree import MODEL_STATE, Checkpoint
from dszero.errors import CheckpointError, some

FORMAT = {"format": "dszero-sharded", "version": 1}
METADATA_FILE = ".metadata"
SKELETON = "checkpoint"
"""The entry that holds Lightning's dict, with a reference in the place of each tensor."""
REFERENCE = "dszero.tensor"

_ALLOWED = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex", "TensorProperties",
        "TensorStorageMetadata", "_MEM_FORMAT_ENCODING",
    },
}  # fmt: skip


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"its {METADATA_FILE} names {module}.{name}, which has no place there")
        return super().find_class(module, name)


def is_sharded(folder: Location) -> bool:
    return (folder / FORMAT_FILE).exists()


def format_of(folder: Location) -> Any:
    return json.loads(folder.fs.cat_file((folder / FORMAT_FILE).path))


def read(folder: Location, weights_only: bool | None) -> Checkpoint:
    """The checkpoint, once all of its files are seen to be there. Large tensors are read when they are used."""
    metadata = _read_metadata(folder)
    tensors: dict[str, StoredTensor] = {}

    def resolve(place: tree.Place, reference: dict[str, Any]) -> Tensor:
        key = reference[REFERENCE]
        if key not in tensors:
            tensors[key] = _stored(folder, metadata, key, reference["shape"])
        # Any other tensor may be kept by a hook for longer than the folder lasts.
        return tensors[key] if place[0] in MODEL_STATE or reference["sharded"] else tensors[key].read()

    with _opened(folder, metadata.storage_data[MetadataIndex(SKELETON)]) as file:
        skeleton = torch.load(io.BytesIO(file.read()), map_location="cpu", weights_only=weights_only)
    return tree.replace(skeleton, resolve, lambda node: isinstance(node, dict) and REFERENCE in node)


def _read_metadata(folder: Location) -> Metadata:
    def refused(cause: str) -> CheckpointError:
        return CheckpointError(f"Cannot load the checkpoint {folder}: {cause}")

    sizes = folder.sizes()
    if FORMAT_FILE not in sizes:
        if "latest" in sizes:
            raise refused("DeepSpeed's own format must be converted first, with `dszero checkpoint convert --trust`.")
        raise refused(f"it is a folder without {FORMAT_FILE}, so it is no sharded checkpoint.")
    if (found := format_of(folder)) != FORMAT:
        raise refused(
            f"it has format version {found.get('version')}, and this dszero reads version {FORMAT['version']}. "
            "Upgrade dszero."
        )
    if METADATA_FILE not in sizes:
        raise refused(f"it has no {METADATA_FILE}: the save did not finish, or a copy left out hidden files.")
    with folder.fs.open((folder / METADATA_FILE).path, "rb") as file:
        metadata = _MetadataUnpickler(file).load()
    if lacking := lacking_files(metadata, sizes):
        raise refused(f"these shards are missing or cut short: {some(lacking)}.")
    return metadata


def lacking_files(metadata: Metadata, sizes: dict[str, int]) -> list[str]:
    """The files that the metadata counts on, and that a folder with these entries does not have in full."""
    spans = metadata.storage_data.values()
    return sorted(
        {span.relative_path for span in spans if sizes.get(span.relative_path, -1) < span.offset + span.length}
    )


def _stored(folder: Location, metadata: Metadata, key: str, shape: list[int]) -> StoredTensor:
    entry = metadata.state_dict_metadata[key]
    assert isinstance(entry, TensorStorageMetadata)
    pieces, end = [], 0
    for chunk in sorted(entry.chunks, key=lambda chunk: chunk.offsets[0]):
        if chunk.offsets[0] == end:
            span = metadata.storage_data[MetadataIndex(key, chunk.offsets)]
            pieces.append(Piece(end, chunk.sizes[0], functools.partial(_read_chunk, folder, span)))
            end += chunk.sizes[0]
    if end != torch.Size(shape).numel():
        raise CheckpointError(f"Cannot load the checkpoint {folder}: its shards do not cover {key}.")
    return StoredTensor(pieces, shape, entry.properties.dtype)


def _read_chunk(folder: Location, span: Any, out: Tensor, first: int) -> None:
    """A chunk is a `torch.save` of one flat tensor. Its bytes go straight to `out`, with nothing unpickled."""
    with explained("load", folder), _opened(folder, span) as file:
        start = torch._C.PyTorchFileReader(file).get_record_offset("data/0")  # type: ignore[attr-defined]
        file.seek(start + first * out.element_size())
        if file.readinto(out.view(torch.uint8).numpy()) != out.nbytes:
            raise EOFError(f"{span.relative_path} is cut short")


@contextmanager
def _opened(folder: Location, span: Any) -> Iterator[Any]:
    with folder.fs.open((folder / span.relative_path).path, "rb") as file:
        yield _create_file_view(file, span.offset, span.length)
