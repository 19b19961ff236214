"""A running engine with state on the host or on disk."""

import functools
from collections.abc import Collection, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from dszero.state.sharded_tensor import ShardedTensor, local
from dszero.zero.engine import Engine
from dszero.zero.layouts import Layout
from dszero.zero.offload.host_adam import HostAdam
from dszero.zero.offload.layouts import OffloadedStage3Layout, OffloadedStage12Layout
from dszero.zero.offload.swap import Swap
from dszero.zero.optim.proxy import State
from dszero_configs.schema import OffloadConfig


class OffloadedEngine(Engine):
    """DeepSpeed sees the host in both cases. Its own swapping knows only the state of an optimizer that it steps."""

    def __init__(
        self,
        module: nn.Module,
        params: Sequence[nn.Parameter],
        config: dict[str, Any],
        device: torch.device,
        fp32_gradients: bool,
        offload: OffloadConfig,
        swap: Swap | None,
    ) -> None:
        self._offload, self._swap = offload, swap
        self.on_host_adam: Collection[Optimizer] = ()
        """The optimizers that run as `DeepSpeedCPUAdam`."""
        super().__init__(module, params, config, device, fp32_gradients)

    @staticmethod
    @override
    def layout_class(config: dict[str, Any]) -> type[Layout]:
        return OffloadedStage3Layout if config["zero_optimization"]["stage"] == 3 else OffloadedStage12Layout

    @property
    @override
    def state_device(self) -> torch.device:
        return self.device if self._offload.optimizer == "none" else torch.device("cpu")

    @override
    def _initialize(self, deepspeed: Any, params: Sequence[nn.Parameter]) -> tuple[Any, Layout]:
        zero, swap = deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3, self._swap
        # It would only make fp32 buffers for gradients, which lie in `p.grad`.
        mends: dict[str, Any] = {"initialize_optimizer_states": lambda _: None}
        if swap and self._offload.optimizer == "nvme":
            master = functools.partial(_master_in_a_file, swap)
            mends["_create_fp32_partitions"] = functools.partialmethod(
                zero._create_fp32_partitions, create_offloaded_master=master
            )
        if swap and self._offload.parameters == "nvme":
            mends["_create_param_groups_fp16_flat_cpu_memory"] = lambda zero: _weights_in_a_file(swap, zero)
        with mock.patch.multiple(zero, **mends):
            engine, layout = super()._initialize(deepspeed, params)
        if swap and isinstance(layout, OffloadedStage3Layout):
            layout.swap, layout.swaps_masters = swap, self._offload.optimizer == "nvme"
            if self._offload.parameters == "nvme":
                layout.swap_weights(swap)
        return engine, layout

    @override
    def store(self, state: State) -> None:
        for tensor in map(local, state.values()) if self._offload.optimizer == "nvme" else ():
            if type(tensor) is Tensor and tensor.is_contiguous():
                self._swap.adopt(tensor)  # type: ignore[union-attr]

    def _for_the_disk(self, state: State) -> list[Tensor]:
        on_disk = self._offload.optimizer == "nvme"
        return [local(value) for value in state.values() if on_disk and isinstance(value, ShardedTensor)]

    @override
    def _take_gradients(self) -> dict[Tensor, Tensor]:
        held = super()._take_gradients()
        return held if isinstance(self.layout, OffloadedStage3Layout) else {p: each.clone() for p, each in held.items()}

    @override
    def step(self, optimizer: Optimizer, gradients: dict[Tensor, Tensor], **kwargs: Any) -> None:
        if isinstance(self.layout, OffloadedStage3Layout):
            self.layout.state_of = lambda param: self._for_the_disk(optimizer.state.get(param, {}))
        super().step(optimizer, gradients, **kwargs)

    @override
    def _step_slices(
        self, optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Tensor, State], kwargs: dict[str, Any]
    ) -> None:
        if optimizer in self.on_host_adam and HostAdam.takes(groups):
            self._host_adam.step(groups, state)
        else:
            super()._step_slices(optimizer, groups, state, kwargs)

    @functools.cached_property
    def _host_adam(self) -> HostAdam:
        return HostAdam()


def _master_in_a_file(swap: Swap, weights: Tensor, _: Any) -> Tensor:
    master = swap.empty(weights.numel(), torch.float32).copy_(weights)
    swap.let_go([master, weights])
    return master.detach()


def _weights_in_a_file(swap: Swap, zero: Any) -> None:
    for group in zero.trainable_param_groups:
        size = sum(param.partition_numel() for param in group["params"])
        zero.param_groups_fp16_flat_cpu_memory.append(swap.empty(size, zero.dtype))
