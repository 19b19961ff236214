"""Gives a module's parameters new placements, one parameter at a time."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from dszero.distributed.dims import ZERO, ParallelDims
from dszero.state.params import model_parallel, module_hooks, pipeline_stage, zero3
from dszero.state.params.owners import owner_of
from dszero.state.params.record import drop_record, record_of, set_spec, spec_of
from dszero.state.spec import ParamSpec


def reshard(
    module: nn.Module,
    specs: Mapping[Tensor, ParamSpec],
    zero3_dims: ParallelDims | None = None,
    synchronize: Callable[[Tensor], None] = lambda _: None,
) -> None:
    """Places the parameters in `specs`, in that order, and unshards the others. Every rank must call this.

    ZeRO-3's partitions stay if they suit `zero3_dims`. `synchronize` makes a full parameter equal on all ranks before
    it is sharded.
    """
    try:
        for param in dict.fromkeys([*specs, *module.parameters()]):
            if zero3.is_partitioned(param):
                zero3.adopt(param)  # The user's own `zero.Init` may have partitioned it.
            spec = specs.get(param)
            if _layout(spec_of(param)) == _layout(spec) and _suits(param, zero3_dims):
                continue
            if owner := owner_of(param):
                owner.unshard(param)
            drop_record(param)
            if spec is not None:
                synchronize(param)
                _place(param, spec)
    finally:  # After a failure, the front end's teardown still moves the module.
        module_hooks.install(module)


def unshard(module: nn.Module) -> None:
    """Turns all sharded parameters into ordinary ones on the host. Every rank must call this."""
    reshard(module, {})


def unshard_one(module: nn.Module, param: Tensor) -> None:
    if owner := owner_of(param):
        owner.unshard(param)
    module_hooks.install(module)


def _place(param: Tensor, spec: ParamSpec) -> None:
    param.grad = None
    set_spec(param, spec)
    if spec.is_model_sharded:
        model_parallel.place(param)
    elif spec.stages:
        pipeline_stage.place(param)


def _suits(param: Tensor, zero3_dims: ParallelDims | None) -> bool:
    if not zero3.is_partitioned(param):
        return True
    return zero3_dims is not None and record_of(param).spec.dims.size(*ZERO) == zero3_dims.size(*ZERO)


def _layout(spec: ParamSpec | None) -> tuple[Any, ...] | None:
    """The placements apart from ZeRO-3's, which the engine adds."""
    placements = {axis: each for axis, each in spec.placements.items() if axis != "dp_shard"} if spec else {}
    return (spec.dims, placements) if spec and placements else None
