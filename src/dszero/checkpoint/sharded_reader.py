"""Reads the `sharded` format, which `docs/checkpoints.md` describes, without running any code from it."""

import functools
import io
import json
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import Metadata
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.utils import _create_file_view

from dszero.checkpoint import tree
from dszero.checkpoint.checksums import Share, damaged, verify_archive
from dszero.checkpoint.pickled import unpickle
from dszero.checkpoint.storage import FORMAT_FILE, Location, explained
from dszero.checkpoint.stored import Chunk, StoredTensor
from dszero.checkpoint.tree import MODEL_STATE, Checkpoint
from dszero.errors import CheckpointError, some
from dszero.utils.deferred import DeferredTensor

FORMAT = {"format": "dszero-sharded", "version": 3}
VERSIONS = (1, 2, 3)
METADATA_FILE = ".metadata"
SKELETON = "checkpoint"
"""Key of the entry that holds Lightning's dict, with a reference in place of each tensor."""
REFERENCE = "dszero.tensor"
PICKLED = "pickled"
"""Marks a reference to the bytes of a `torch.save`."""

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


def version_of(folder: Location) -> int:
    file = folder / FORMAT_FILE
    try:
        found = json.loads(folder.fs.cat_file(file.path))
    except ValueError:
        found = None
    if not isinstance(found, dict) or found.get("format") != FORMAT["format"] or type(found.get("version")) is not int:
        raise damaged(file, f"it should hold {json.dumps(FORMAT)}")
    return found["version"]


def checksum(data: Any, save: str) -> int:
    """Returns a CRC seeded with the save's ID, so that a shard from another save fails the check."""
    return zlib.crc32(data, zlib.crc32(save.encode()))


def with_own_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4, "little")


def verify(folder: Location, share: Share) -> None:
    metadata = _read_metadata(folder)
    _read_skeleton(folder, metadata)
    chunks = {
        (key, chunk.offsets): chunk.sizes[0] * entry.properties.dtype.itemsize
        for key, entry in metadata.state_dict_metadata.items()
        if isinstance(entry, TensorStorageMetadata)
        for chunk in entry.chunks
    }
    for chunk in share.of(chunks):
        _read_bytes(folder, metadata, metadata.storage_data[MetadataIndex(*chunk)], _buffer(chunks[chunk]))


def read(folder: Location, weights_only: bool | None) -> Checkpoint:
    """Returns the checkpoint after checking that all its files exist. Large tensors are read lazily."""
    metadata = _read_metadata(folder)
    tensors: dict[str, StoredTensor] = {}

    def resolve(place: tree.Place, reference: dict[str, Any]) -> Tensor:
        key = reference[REFERENCE]
        if key not in tensors:
            tensors[key] = _stored(folder, metadata, key, reference["shape"])
        if PICKLED in reference:
            load = functools.partial(_unpickled, folder, tensors[key], weights_only)
            form = reference[PICKLED]
            return DeferredTensor(load, form[0], form[1], "cpu") if form else load()
        # Read other tensors now, since a hook may keep them after the folder is deleted.
        return tensors[key] if place[0] in MODEL_STATE or reference["sharded"] else tensors[key].read()

    skeleton = torch.load(_read_skeleton(folder, metadata), map_location="cpu", weights_only=weights_only)
    return tree.replace(skeleton, resolve, lambda node: isinstance(node, dict) and REFERENCE in node)


def _unpickled(folder: Location, data: StoredTensor, weights_only: bool | None) -> Any:
    with explained("load", folder):
        return unpickle(data.read(), weights_only)


def _read_metadata(folder: Location) -> Metadata:
    def refused(cause: str) -> CheckpointError:
        return CheckpointError(f"Cannot load the checkpoint {folder}: {cause}")

    sizes = folder.sizes()
    if FORMAT_FILE not in sizes:
        if "latest" in sizes:
            raise refused("DeepSpeed's own format must be converted first, with `dszero checkpoint convert --trust`.")
        raise refused(f"it is a folder without {FORMAT_FILE}, so it is no sharded checkpoint.")
    if (version := version_of(folder)) not in VERSIONS:
        raise refused(
            f"its {FORMAT_FILE} has version {version}, and this dszero reads up to {VERSIONS[-1]}. Upgrade dszero."
        )
    if METADATA_FILE not in sizes:
        raise refused(f"it has no {METADATA_FILE}: the save did not finish, or a copy left out hidden files.")
    data = folder.fs.cat_file((file := folder / METADATA_FILE).path)
    if version > 1 and with_own_checksum(data[:-4]) != data:
        raise damaged(file, "its checksum does not match")
    try:
        metadata = _MetadataUnpickler(io.BytesIO(data)).load()
    except Exception as error:
        raise damaged(file, str(error)) from error
    if lacking := lacking_files(metadata, sizes):
        raise refused(f"these shards are missing or cut short: {some(lacking)}.")
    return metadata


def lacking_files(metadata: Metadata, sizes: dict[str, int]) -> list[str]:
    """Returns the files that the metadata refers to and that are missing or truncated according to `sizes`."""
    spans = metadata.storage_data.values()
    return sorted(
        {span.relative_path for span in spans if sizes.get(span.relative_path, -1) < span.offset + span.length}
    )


def _stored(folder: Location, metadata: Metadata, key: str, shape: list[int]) -> StoredTensor:
    entry = metadata.state_dict_metadata[key]
    assert isinstance(entry, TensorStorageMetadata)
    runs = []
    end = 0
    for chunk in sorted(entry.chunks, key=lambda chunk: chunk.offsets[0]):
        if chunk.offsets[0] == end:
            span = metadata.storage_data[MetadataIndex(key, chunk.offsets)]
            fill = functools.partial(_read_chunk, folder, metadata, span, chunk.sizes[0])
            runs.append(Chunk(end, chunk.sizes[0], fill))
            end += chunk.sizes[0]
    if end != torch.Size(shape).numel():
        raise CheckpointError(f"Cannot load the checkpoint {folder}: its shards do not cover {key}.")
    return StoredTensor(runs, shape, entry.properties.dtype)


def _read_skeleton(folder: Location, metadata: Metadata) -> io.BytesIO:
    span = metadata.storage_data[MetadataIndex(SKELETON)]
    with _opened(folder, span) as file:
        data = file.read(span.length)
    if metadata.planner_data:
        _require_checksum(folder, metadata, span, data)
    else:
        verify_archive(io.BytesIO(data), folder / span.relative_path)
    return io.BytesIO(data)


def _read_chunk(folder: Location, metadata: Metadata, span: Any, size: int, out: Tensor, first: int) -> None:
    """Reads part of a chunk into `out`. The checksum covers the whole chunk, so a partial read needs a buffer."""
    if out.numel() == size:
        _read_bytes(folder, metadata, span, out.view(torch.uint8))
    else:
        _read_bytes(folder, metadata, span, chunk := _buffer(size * out.element_size()))
        out.copy_(chunk.view(out.dtype)[first : first + out.numel()])


def _buffer(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _read_bytes(folder: Location, metadata: Metadata, span: Any, out: Tensor) -> None:
    """Reads a chunk, which is a `torch.save` of one flat tensor, straight into `out` without unpickling."""
    name = folder / span.relative_path
    data = out.numpy()
    with explained("load", folder), _opened(folder, span) as file:
        try:
            file.seek(torch._C.PyTorchFileReader(file).get_record_offset("data/0"))  # type: ignore[attr-defined]
            is_complete = file.readinto(data) == out.numel()
            in_archive = None if metadata.planner_data else _checksum_in_archive(file, span.length)
        except (RuntimeError, ValueError, zipfile.BadZipFile) as error:
            raise damaged(name, "a tensor's headers are not valid") from error
    if not is_complete:
        raise damaged(name, "it is cut short")
    if metadata.planner_data:
        _require_checksum(folder, metadata, span, data)
    elif in_archive not in (None, zlib.crc32(data.data)):
        raise damaged(name, "a tensor's checksum does not match")


def _checksum_in_archive(file: Any, length: int) -> int | None:
    """Returns the CRC from the zip directory at the archive's end. Format version 1 has no other checksum."""
    file.seek(start := max(length - 2**12, 0))
    end = io.BytesIO()
    end.seek(start)  # The directory must stay at its original offset.
    end.write(file.read(length - start))
    records = zipfile.ZipFile(end).infolist()
    found = (each.CRC for each in records if each.filename.endswith("/data/0"))
    return next(found, 0) if any(each.CRC for each in records) else None


def _require_checksum(folder: Location, metadata: Metadata, span: Any, data: Any) -> None:
    saved = metadata.planner_data
    if checksum(data, saved["save"]) != saved["checksums"][span.relative_path, span.offset]:
        raise damaged(folder / span.relative_path, "a checksum does not match, or the file is from another save")


@contextmanager
def _opened(folder: Location, span: Any) -> Iterator[Any]:
    with folder.fs.open((folder / span.relative_path).path, "rb") as file:
        yield _create_file_view(file, span.offset, span.length)
