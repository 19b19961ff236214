"""Decides where a run stores its state: on the device, on the host or on disk. All engines of the run share it."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer

from dszero.config.settings import Settings
from dszero.distributed import ranks
from dszero.state.optim.whole import plain_parts
from dszero.utils.patching import Changes, reversible
from dszero.zero.layouts.base import Layout
from dszero.zero.native import BuildError, load_op
from dszero.zero.offload import host_adam
from dszero.zero.offload.adaptive import AdaptiveOffload
from dszero.zero.offload.layouts import OffloadedStage3Layout
from dszero.zero.offload.swap import Swap, folder_problem
from dszero.zero.patches import offload as patches


class Offload:
    """Manages offload. To DeepSpeed, NVMe offload looks like CPU offload, with tensors that dszero backs with files."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._config = settings.offload
        self._device = device
        self._swap: Swap | None = None
        self._uses_host_adam: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()
        self._steps_on_host = self._config.optimizer in ("cpu", "nvme")
        self.is_static = settings.is_offloaded
        """Whether any state is permanently off the device."""
        self.state_device = torch.device("cpu") if self._steps_on_host else device
        """The device of reduced gradients, master weights and optimizer state."""
        self.adaptive: AdaptiveOffload | None = None

    def problems(self, disk_bytes: int) -> Iterator[str]:
        """Yields problems with the NVMe settings. `disk_bytes` is the swap space that this node's ranks need."""
        if self._config.nvme_path is None or not disk_bytes:
            return
        if problem := folder_problem(Path(self._config.nvme_path).expanduser(), disk_bytes):
            yield f"offload.nvme_path={self._config.nvme_path}: {problem}."
            return
        try:
            load_op("AsyncIOBuilder", self._device)
        except BuildError as error:
            yield f"offload to 'nvme' needs DeepSpeed's asynchronous I/O, and {error}. Or offload to 'cpu'."

    @reversible
    def starting(self, deepspeed: Any, config: dict[str, Any], trains: bool) -> Changes:
        """Applies the offload patches for the duration of `deepspeed.initialize`."""
        swaps_optimizer = self._config.optimizer == "nvme"
        swaps_weights = self._config.parameters == "nvme"
        if (
            self._swap is None
            and self._config.nvme_path is not None
            and (swaps_weights or (trains and swaps_optimizer))
        ):
            aio = load_op("AsyncIOBuilder", self._device)
            root = Path(self._config.nvme_path).expanduser()
            self._swap = Swap(root, aio, config.get("aio", {}), pinned=self._device.type == "cuda")
        stage3 = deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3
        if self.is_static:
            yield patches.no_fp32_gradient_buffers(stage3)
        if (swap := self._swap) is not None:
            master = functools.partial(_master_in_a_file, swap) if swaps_optimizer else None
            yield patches.file_backed_state(
                stage3, master, (lambda zero: _weights_in_a_file(swap, zero)) if swaps_weights else None
            )

    def attach(self, layout: Layout) -> None:
        if self._swap and isinstance(layout, OffloadedStage3Layout):
            layout.swap = self._swap
            layout.swaps_masters = self._config.optimizer == "nvme"
            if self._config.parameters == "nvme":
                layout.swap_weights(self._swap)

    def store(self, tensors: Iterable[Tensor]) -> None:
        """Moves optimizer state, which is on `state_device`, to disk if it belongs there."""
        if self._swap is not None and self._config.optimizer == "nvme":
            for tensor in (part for each in tensors for part in plain_parts(each)):
                if type(tensor) is Tensor and tensor.is_contiguous():
                    self._swap.adopt(tensor)

    def choose_kernels(self, optimizers: Iterable[Optimizer]) -> None:
        """Decides which optimizers run as `DeepSpeedCPUAdam`. Every rank must call this."""
        for optimizer in optimizers if self._steps_on_host else ():
            if optimizer not in self._uses_host_adam:
                reason = next(
                    filter(None, ranks.all_gather_object(host_adam.why_unsuitable(optimizer, self._device))), None
                )
                how = f"as it is: {reason}" if reason else "as DeepSpeedCPUAdam"
                rank_zero_info(f"dszero: {type(optimizer).__name__} runs on the host {how}")
                self._uses_host_adam[optimizer] = reason is None

    def kernel_for(self, optimizer: Optimizer, groups: list[dict[str, Any]]) -> host_adam.HostAdam | None:
        return self._host_adam if self._uses_host_adam.get(optimizer) and host_adam.HostAdam.takes(groups) else None

    @functools.cached_property
    def _host_adam(self) -> host_adam.HostAdam:
        return host_adam.HostAdam()

    def close(self) -> None:
        """Deletes the swap files. State in them stays valid, since the OS keeps a mapped file until it is unmapped."""
        if self._swap is not None:
            self._swap.close()


def _master_in_a_file(swap: Swap, weights: Tensor, _: Any) -> Tensor:
    master = swap.empty(weights.numel(), torch.float32).copy_(weights)
    swap.drop_pages([master, weights])
    return master.detach()


def _weights_in_a_file(swap: Swap, zero: Any) -> None:
    for group in zero.trainable_param_groups:
        size = sum(param.partition_numel() for param in group["params"])
        zero.param_groups_fp16_flat_cpu_memory.append(swap.empty(size, zero.dtype))
