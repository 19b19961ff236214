"""Writes the `sharded` format: each rank writes its own shards, then rank 0 commits them by writing the metadata."""

import functools
import io
import itertools
import json
import pickle
import secrets
from collections.abc import Callable, Collection, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, SavePlan, WriteItem
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import _StoragePrefix
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from dszero.checkpoint import storage, tree
from dszero.checkpoint.pickled import Pickled
from dszero.checkpoint.sharded_reader import (
    FORMAT,
    METADATA_FILE,
    PICKLED,
    REFERENCE,
    SKELETON,
    VERSIONS,
    checksum,
    lacking_files,
    version_of,
    with_own_checksum,
)
from dszero.checkpoint.storage import FORMAT_FILE, Location, explained
from dszero.checkpoint.stored import StoredTensor
from dszero.checkpoint.tree import MODEL_STATE, Checkpoint, Place
from dszero.distributed import ranks
from dszero.errors import CheckpointError, some
from dszero.state.flat_shard import FlatShardSpec
from dszero.state.sharded_tensor import ShardedTensor, with_contiguous_shards

_CHUNK = 2**23
"""Number of elements of a device tensor that are copied to the host at a time."""
_LARGE = 2**16
_SMALLEST_FILE = 2**23
_FILES_AT_ONCE = 3
"""Number of files written concurrently, so that one is written while another waits for the disk."""


class Shards(DefaultSavePlanner):
    """Plans and writes this rank's part of a checkpoint. Every rank must construct one.

    `replicated` identifies the full tensors that are equal on all ranks, so the ranks split the writing of them. Rank 0
    writes all other full tensors. With `snapshot`, training may continue before `write` is called.
    """

    def __init__(
        self, checkpoint: Checkpoint, path: storage.PathLike, replicated: Collection[Hashable], snapshot: bool = False
    ) -> None:
        super().__init__()
        self._data: dict[MetadataIndex, Callable[[], Any]] = {}
        self._items: list[WriteItem] = []
        self._checksums: dict[MetadataIndex, int] = {}
        self._snapshot = snapshot
        own = tree.tensors_in(checkpoint)
        keys: dict[Place, str] = {}
        with ranks.failing_together(), explained("save", path):
            if ranks.rank() == 0:
                keys = self._add_skeleton(checkpoint)
        shared = [p for p in keys if isinstance(own[p], ShardedTensor) or tree.identity(own[p]) in replicated]
        self.path, self._generation, keys = ranks.broadcast_object((path, secrets.token_hex(4), keys))
        parts = tree.matching(own, shared)
        for place, key in keys.items():
            if place in parts:
                tensor = with_contiguous_shards(parts[place])
                even = FlatShardSpec.even(tensor.numel(), ranks.world_size())
                split = tensor.split.deduplicated() if isinstance(tensor, ShardedTensor) else even
                self._add(key, tensor, split.of(ranks.rank()))
            elif ranks.rank() == 0:
                self._add(key, own[place], slice(0, own[place].numel()))

    def _add_skeleton(self, checkpoint: Checkpoint) -> dict[Place, str]:
        """Adds the skeleton, and returns the key of each tensor that is stored outside it."""
        keys: dict[Hashable, str] = {}
        places: dict[str, Place] = {SKELETON: ()}

        def refer(place: Place, tensor: Tensor) -> Any:
            sharded = isinstance(tensor, ShardedTensor)
            if not tensor.numel():
                return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            plain = (
                type(tensor) in (Tensor, StoredTensor) and tensor.layout == torch.strided and not tensor.is_quantized
            )
            if not (sharded or (plain and (tensor.numel() >= _LARGE or (place[0] in MODEL_STATE and tensor.ndim)))):
                return tree.without_surplus(tensor)
            if (identity := tree.identity(tensor)) not in keys:
                key = _key(checkpoint, place)
                keys[identity] = key if key not in places else f"{key}#{len(places)}"
                places[keys[identity]] = place
            reference = {REFERENCE: keys[identity], "shape": list(tensor.shape), "sharded": sharded}
            return {**reference, PICKLED: tensor.form} if isinstance(tensor, Pickled) else reference

        buffer = io.BytesIO()
        torch.save(tree.replace(checkpoint, refer), buffer)
        self._items.append(WriteItem(MetadataIndex(SKELETON), WriteItemType.BYTE_IO))
        self._data[MetadataIndex(SKELETON)] = lambda: buffer
        return {place: key for key, place in places.items() if place}

    def _add(self, key: str, tensor: Tensor, own: slice) -> None:
        for start in range(own.start, own.stop, _CHUNK):
            part = slice(start, min(start + _CHUNK, own.stop))
            chunk = ChunkStorageMetadata(torch.Size([start]), torch.Size([part.stop - start]))
            data = TensorWriteData(chunk, TensorProperties(tensor.dtype), torch.Size([tensor.numel()]))
            item = WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
            read: Callable[[], Tensor] = functools.partial(_elements, tensor, part)
            if self._snapshot:
                read = read().to("cpu", copy=True).detach
            self._items.append(item)
            self._data[item.index] = read

    def resolve_data(self, write_item: WriteItem) -> Any:
        value = self._data.pop(write_item.index)()
        value = value.cpu().resolve_conj().resolve_neg().contiguous() if isinstance(value, Tensor) else value
        data = value.view(torch.uint8).numpy() if isinstance(value, Tensor) else value.getbuffer()
        self._checksums[write_item.index] = checksum(data, self._generation)
        return value

    def write(self, group: dist.ProcessGroup | None = None, progress: Callable[[int], Any] = lambda _: None) -> None:
        """Writes the checkpoint. Every rank must call this. It uses only `group`, so it can overlap with training."""
        target = folder = None
        try:
            with ranks.failing_together(group), explained("save", self.path):
                target = Location.of(self.path)
                folder = _prepare(target) if ranks.rank() == 0 else None
            assert target is not None
            folder = Location(target.fs, ranks.all_gather_object(folder and folder.path, group)[0] or "")
            with ranks.failing_together(group), explained("save", self.path):
                results = self._write_slices(folder, progress)
        except CheckpointError:
            if folder is not None and ranks.rank() == 0:
                with suppress(OSError):  # Free the space, since a full disk may be why the save failed.
                    _delete_files(folder, lambda name: name.startswith(self._generation) or folder != target)
            raise
        written = ranks.all_gather_object((self._items, results, self._checksums), group)
        with ranks.failing_together(group), explained("save", self.path):
            if ranks.rank() == 0:
                self._commit(folder, target, written)

    def _write_slices(self, folder: Location, progress: Callable[[int], Any]) -> list[Any]:
        if folder.is_local:
            writer = FileSystemWriter(folder.path, per_thread_copy_ahead=0)
        else:
            writer = FsspecWriter(str(folder), sync_files=False, per_thread_copy_ahead=0)

        def write_file(number: int, items: list[WriteItem]) -> list[Any]:
            plan = SavePlan(items, _StoragePrefix(f"{self._generation}-{ranks.rank()}-{number}-"))
            results = writer.write_data(plan, self).wait()
            progress(sum(map(_bytes, items)))
            return results

        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            return list(itertools.chain.from_iterable(pool.map(write_file, itertools.count(), self._files())))

    def _files(self) -> Iterator[list[WriteItem]]:
        """Groups the items into small files, since the writer keeps a host copy of everything in one file."""
        sizes = [_bytes(item) for item in self._items]
        limit = max(sum(sizes) // 32, _SMALLEST_FILE)
        start = 0
        total = 0
        for index, size in enumerate(sizes, 1):
            total += size
            if total >= limit or index == len(sizes):
                yield self._items[start:index]
                start = index
                total = 0

    def _commit(self, folder: Location, target: Location, written: list[tuple[Any, ...]]) -> None:
        _, metadata = create_default_global_save_plan([SavePlan(items) for items, *_ in written])
        metadata.storage_data = {result.index: result.storage_data for _, results, _ in written for result in results}
        spans = {index: (span.relative_path, span.offset) for index, span in metadata.storage_data.items()}
        checksums = {spans[index]: value for *_, own in written for index, value in own.items()}
        metadata.planner_data = {"save": self._generation, "checksums": checksums}
        if lacking := lacking_files(metadata, folder.sizes()):
            raise CheckpointError(
                f"Cannot save the checkpoint {target}: rank 0 does not see {some(lacking)}. "
                "The sharded format needs a filesystem that all ranks share."
            )
        with storage.writing(folder / METADATA_FILE) as stream:
            stream.write(with_own_checksum(pickle.dumps(metadata)))
        if version_of(folder) != FORMAT["version"]:  # Update it last: version 1's metadata has no checksum.
            _write_format(folder)
        if folder != target:
            storage.move_over(folder, target)
        _delete_files(target, lambda name: name.endswith(".distcp") and not name.startswith(self._generation))


def _prepare(target: Location) -> Location:
    """Returns the folder to write to. An existing checkpoint gets the new files next to its own, and stays valid."""
    storage.require_replaceable(target)
    with suppress(CheckpointError):  # A damaged checkpoint is replaced entirely.
        if not target.is_link and (target / METADATA_FILE).exists() and version_of(target) in VERSIONS:
            return target
    # An object store cannot rename, so write in place. The folder is not a checkpoint until it has its metadata.
    folder = target.hidden("partial") if target.is_local or target.fs.isfile(target.path) else target
    storage.delete(folder)
    folder.fs.makedirs(folder.path, exist_ok=True)
    _write_format(folder)
    return folder


def _write_format(folder: Location) -> None:
    with storage.writing(folder / FORMAT_FILE) as stream:
        stream.write(json.dumps(FORMAT).encode() + b"\n")


def _delete_files(folder: Location, unwanted: Callable[[str], bool]) -> None:
    for name in filter(unwanted, folder.sizes()):
        storage.delete(folder / name)


def _key(checkpoint: Checkpoint, place: Place) -> str:
    """Returns the tensor's dotted path, with the parameter's name in place of its index in the optimizer."""
    if place[0] == "optimizer_states" and place[2:3] == ("state",):
        names = checkpoint[place[0]][place[1]].get("param_names", {})
        place = (*place[:3], names.get(place[3], place[3]), *place[4:])
    return tree.label(place)


def _elements(tensor: Tensor, part: slice) -> Tensor:
    if isinstance(tensor, ShardedTensor):
        first_held = tensor.split.of(ranks.rank()).start
        values = tensor.local[part.start - first_held : part.stop - first_held]
    else:
        values = tensor.read_slice(part) if isinstance(tensor, StoredTensor) else tensor.reshape(-1)[part]
    return tree.without_surplus(values.detach())


def _bytes(item: WriteItem) -> int:
    return item.tensor_data.chunk.sizes[0] * item.tensor_data.properties.dtype.itemsize if item.tensor_data else 0
