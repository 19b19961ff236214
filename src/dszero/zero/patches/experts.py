"""Tells DeepSpeed which parameters are experts, which ZeRO shards among the ranks that have the same ones."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn

from dszero.distributed.dims import SAME_SHARD
from dszero.state.spec import cut_of

_NAME = "dszero"
_MARKS = ("allreduce", "group_name")


def is_expert(param: Tensor) -> bool:
    cut = cut_of(param)
    return cut is not None and cut.dims.ep > 1


def parameter_groups(params: Sequence[Tensor]) -> list[dict[str, Any]]:
    """Those of the engine's optimizer. The user's own optimizer keeps its groups."""
    dense, experts = [p for p in params if not is_expert(p)], [p for p in params if is_expert(p)]
    return [group for group in ({"params": dense}, {"params": experts, "moe": True, "name": _NAME}) if group["params"]]


def mark_for_partitioning(param: Any) -> None:
    if is_expert(param):
        param.ds_zero_placement_family, param.ds_zero_partition_group_name = "autoep_expert", _NAME
        param.ds_zero_partition_process_group = param.ds_cut.dims.group(*SAME_SHARD)


@contextmanager
def experts_known(deepspeed: Any, module: nn.Module) -> Iterator[None]:
    """For the life of an engine. An `MoE` layer that is not divided is an ordinary module to it."""
    groups, experts = deepspeed.utils.groups, list(filter(is_expert, module.parameters()))
    with ExitStack() as scope:
        for param in module.parameters():
            own = {name: vars(param).pop(name) for name in _MARKS if name in vars(param)}
            scope.callback(_set_marks, param, own)
        for param in experts:
            _set_marks(param, {"allreduce": False, "group_name": _NAME})
        for dims in {vars(param)["ds_cut"].dims for param in experts}:
            scope.enter_context(mock.patch.dict(groups._EXPERT_PARALLEL_GROUP, {_NAME: dims.group("ep")}))
            scope.enter_context(mock.patch.dict(groups._EXPERT_DATA_PARALLEL_GROUP, {_NAME: dims.group(*SAME_SHARD)}))
        yield


def _set_marks(param: Tensor, marks: dict[str, Any]) -> None:
    for name in _MARKS:
        vars(param).pop(name, None)
    vars(param).update(marks)


@contextmanager
def starting_with_experts(deepspeed: Any, has_groups: bool) -> Iterator[None]:
    """The engine would look for layers of its own, and make process groups for them, once and for good."""
    configure = deepspeed.DeepSpeedEngine._configure_distributed_model

    def configure_and_correct(engine: Any, model: nn.Module) -> None:
        configure(engine, model)
        engine.has_moe_layers = has_groups

    with (
        mock.patch.object(deepspeed.moe.layer.MoE, "set_deepspeed_parallelism", lambda *_: None),
        mock.patch.object(deepspeed.DeepSpeedEngine, "_configure_distributed_model", configure_and_correct),
    ):
        yield
