"""Reads a checkpoint folder written by Lightning's own DeepSpeed strategy at stages 1 to 3. This unpickles it."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dszero.checkpoint.checksums import verify_archive
from dszero.checkpoint.storage import explained
from dszero.checkpoint.stored import Chunk, StoredTensor
from dszero.checkpoint.tree import OURS, Checkpoint
from dszero.errors import CheckpointError, some
from dszero.state.flat_shard import FlatShardSpec
from dszero.zero.loss_scale import DeepSpeedLossScale

_DEEPSPEEDS_OWN = {
    "buffer_names", "checkpoint_parallel_dimensions", "data_sampler", "dp_world_size", "ds_config", "ds_version",
    "frozen_param_fragments", "frozen_param_shapes", "global_samples", "global_steps", "lr_scheduler", "module",
    "mp_world_size", "optimizer", "param_shapes", "random_ltd", "shared_params", "skipped_steps",
    "sparse_tensor_module_names", "universal_checkpoint_info",
}  # fmt: skip


@dataclass(frozen=True)
class _Member:
    """Locates one parameter in the flat buffers, of which each rank has one partition."""

    name: str
    buffer: int
    extract: Callable[[Sequence[Tensor]], Tensor]


def is_stock(folder: Path) -> bool:
    return (folder / "latest").is_file() or any(folder.glob("*_model_states.pt"))


def read_stock(folder: Path) -> Checkpoint:
    """Returns the checkpoint as an ordinary Lightning dict, with the fp32 master weights as its weights."""
    with explained("load", folder):
        if (folder / "latest").is_file():
            folder = folder / (folder / "latest").read_text(encoding="utf-8").strip()
        models = _load_ranks(folder, "model")
        zeros = [each["optimizer_state_dict"] for each in _load_ranks(folder, "optim")]
        if not models or not zeros or "pytorch-lightning_version" not in models[0]:
            raise CheckpointError(
                f"{folder} is not from Lightning's DeepSpeed strategy at stage 1, 2 or 3, or lacks files."
            )
        model = models[0]
        partitioned = "fp32_flat_groups" in zeros[0]
        if model["mp_world_size"] != 1:
            raise CheckpointError(f"{folder} comes from a model-parallel run, which dszero cannot convert.")
        if len(zeros) != model["dp_world_size"] or (partitioned and len(models) != len(zeros)):
            raise CheckpointError(
                f"{folder} was written by {model['dp_world_size']} ranks, and lacks the files of some."
            )
        return _assemble(models, zeros, partitioned)


def _load_ranks(folder: Path, kind: str) -> list[dict[str, Any]]:
    files = sorted(
        folder.glob(f"*_{kind}_states.pt"), key=lambda file: [int(n) for n in re.findall(r"rank_(\d+)", file.name)]
    )
    for file in files:
        with file.open("rb") as stream:
            verify_archive(stream, file)
    return [torch.load(file, map_location="cpu", mmap=True, weights_only=False) for file in files]


def _assemble(models: list[dict[str, Any]], zeros: list[dict[str, Any]], partitioned: bool) -> Checkpoint:
    model = models[0]
    members = list(_partitioned(model, len(zeros)) if partitioned else _end_to_end(model, zeros[0]))
    masters_key = "fp32_flat_groups" if partitioned else "single_partition_of_fp32_groups"
    masters = {member.name: member.extract([zero[masters_key][member.buffer] for zero in zeros]) for member in members}

    state = {**model["module"], **masters}
    for name, shape in (model["frozen_param_shapes"] or {}).items() if partitioned else ():
        state[name] = _joined([each["frozen_param_fragments"][name] for each in models], 0, shape)
    state.update({alias: state[name] for alias, name in model["shared_params"].items() if name in state})
    if empty := [name for name, value in state.items() if partitioned and getattr(value, "shape", None) == (0,)]:
        raise CheckpointError(f"The checkpoint has no values for {some(empty)}.")

    order = {name: place for place, name in enumerate(state)}
    members.sort(key=lambda member: order[member.name])  # Module order, for loading by position.
    optimizer = _optimizer(
        [zero["optimizer_state_dict" if partitioned else "base_optimizer_state"] for zero in zeros], members
    )
    checkpoint = {key: value for key, value in model.items() if key not in _DEEPSPEEDS_OWN}
    checkpoint.update(state_dict=state, optimizer_states=[{**optimizer, "master_weights": masters}])
    if (scaler := zeros[0]["loss_scaler"]).dynamic:
        checkpoint[OURS] = {"loss_scale": {name: getattr(scaler, name) for name in DeepSpeedLossScale.STATE}}
    return checkpoint


def _optimizer(parts: list[dict[str, Any]], members: list[_Member]) -> dict[str, Any]:
    result: dict[str, Any] = {"state": {}, "param_groups": [], "param_names": {}}
    for group in parts[0]["param_groups"]:
        own = [member for member in members if member.buffer in group["params"]]
        first = len(result["param_names"])
        result["param_groups"].append({**group, "params": list(range(first, first + len(own)))})
        for number, member in enumerate(own, first):
            result["param_names"][number] = member.name
            for key, value in parts[0]["state"].get(member.buffer, {}).items():
                if isinstance(value, Tensor) and value.ndim:
                    value = member.extract([part["state"][member.buffer][key] for part in parts])
                elif key == "step":  # DeepSpeed keeps one int, but each parameter needs its own tensor.
                    value = torch.tensor(float(value))
                elif isinstance(value, Tensor):
                    value = value.clone()
                result["state"].setdefault(number, {})[key] = value
    return result


def _end_to_end(model: dict[str, Any], zero: dict[str, Any]) -> Iterator[_Member]:
    """Locates the parameters at stages 1 and 2, where they are consecutive in the concatenated partitions."""
    paddings = zero.get("param_alignment_paddings")
    for buffer, shapes in enumerate(model["param_shapes"]):
        offset = 0
        for index, (name, shape) in enumerate(shapes.items()):
            yield _Member(name, buffer, functools.partial(_joined, offset=offset, shape=shape))
            offset += shape.numel() + (paddings[buffer][index] if paddings else 0)


def _partitioned(model: dict[str, Any], ranks: int) -> Iterator[_Member]:
    """Locates the parameters at stage 3, where each rank's partition holds its shard of each parameter in order."""
    for buffer, shapes in enumerate(model["param_shapes"]):
        offset = 0
        for name, shape in shapes.items():
            own = slice(offset, offset := offset + FlatShardSpec.even(shape.numel(), ranks).partition_size)
            yield _Member(name, buffer, functools.partial(_joined_slices, own=own, shape=shape))


def _joined_slices(parts: Sequence[Tensor], own: slice, shape: torch.Size) -> Tensor:
    return _joined([part[own] for part in parts], 0, shape)


def _joined(parts: Sequence[Tensor], offset: int, shape: torch.Size) -> Tensor:
    """Returns the tensor of `shape` that starts at `offset` in the concatenation of `parts`."""
    starts = list(itertools.accumulate((part.numel() for part in parts), initial=-offset))
    if starts[-1] < shape.numel():
        raise CheckpointError("The checkpoint's shards are smaller than its parameters.")
    chunks = [
        Chunk(start, part.numel(), functools.partial(_fill, part)) for start, part in zip(starts, parts, strict=False)
    ]
    return StoredTensor(chunks, shape, parts[0].dtype)


def _fill(part: Tensor, out: Tensor, first: int) -> None:
    out.copy_(part.detach()[first : first + out.numel()])
