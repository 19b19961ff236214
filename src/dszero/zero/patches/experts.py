"""Tells DeepSpeed which parameters are experts, which ZeRO partitions among the ranks that hold the same ones."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dszero.distributed.dims import ZERO_OF_EXPERTS, ParallelDims
from dszero.state.params.record import record_of, spec_of
from dszero.utils.patching import Changes, do_nothing, on_exit, replaced, replaced_item
from dszero.zero.patches.registry import patch

_NAME = "dszero"


def is_expert(param: Tensor) -> bool:
    spec = spec_of(param)
    return spec is not None and "ep" in spec.placements


def parameter_groups(params: Sequence[Tensor]) -> list[dict[str, Any]]:
    """Returns the proxy optimizer's parameter groups. The user's optimizer keeps its own."""
    dense = {"params": [param for param in params if not is_expert(param)]}
    experts = {"params": list(filter(is_expert, params)), "moe": True, "name": _NAME}
    return [group for group in (dense, experts) if group["params"]]


def mark_for_partitioning(param: Any) -> None:
    if is_expert(param):
        param.ds_zero_placement_family = "autoep_expert"
        param.ds_zero_partition_group_name = _NAME
        param.ds_zero_partition_process_group = record_of(param).spec.dims.group(*ZERO_OF_EXPERTS)


@patch
def own_expert_groups(deepspeed: Any, module: nn.Module, dims: ParallelDims) -> Changes:
    """DeepSpeed treats the weights of any `MoE` layer as experts, and knows only the groups that it created."""
    for param in module.parameters():
        marks = {"allreduce": False, "group_name": _NAME} if is_expert(param) else {}
        yield on_exit(_set_marks, param, _set_marks(param, marks))
    if dims.ep > 1:
        groups = deepspeed.utils.groups
        yield replaced_item(groups._EXPERT_PARALLEL_GROUP, _NAME, dims.group("ep"))
        yield replaced_item(groups._EXPERT_DATA_PARALLEL_GROUP, _NAME, dims.group(*ZERO_OF_EXPERTS))


def _set_marks(param: Tensor, marks: dict[str, Any]) -> dict[str, Any]:
    """Sets DeepSpeed's MoE attributes on `param` to `marks`, and returns their previous values."""
    earlier: dict[str, Any] = {
        name: vars(param).pop(name) for name in ("allreduce", "group_name") if name in vars(param)
    }
    vars(param).update(marks)
    return earlier


@patch
def no_search_for_moe_layers(deepspeed: Any, has_expert_groups: bool) -> Changes:
    """The engine looks for `MoE` layers, and creates process groups for them that last as long as the process."""
    configure = deepspeed.DeepSpeedEngine._configure_distributed_model

    def configure_and_correct(engine: Any, model: nn.Module) -> None:
        configure(engine, model)
        engine.has_moe_layers = has_expert_groups

    yield replaced(deepspeed.moe.layer.MoE, "set_deepspeed_parallelism", do_nothing)
    yield replaced(deepspeed.DeepSpeedEngine, "_configure_distributed_model", configure_and_correct)
