"""What one run needs to keep state on the host or on disk."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from torch.optim import Optimizer

from dszero.config.settings import Settings
from dszero.distributed import ranks
from dszero.zero.native import BuildError, load_op
from dszero.zero.offload import host_adam
from dszero.zero.offload.engine import OffloadedEngine
from dszero.zero.offload.swap import Swap, folder_problem


class Offloading:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._settings, self._config, self._device = settings, settings.offload, device
        self._swap: Swap | None = None
        self._is_host_adam: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()

    def problems(self, disk_bytes: int) -> Iterator[str]:
        """`disk_bytes` is what the ranks of this node will swap."""
        if self._config.nvme_path is None or not disk_bytes:
            return
        if problem := folder_problem(Path(self._config.nvme_path).expanduser(), disk_bytes):
            yield f"offload.nvme_path={self._config.nvme_path}: {problem}."
            return
        try:
            load_op("AsyncIOBuilder", self._device)
        except BuildError as error:
            yield f"offload to 'nvme' needs DeepSpeed's asynchronous I/O, and {error}. Or offload to 'cpu'."

    def new_engine(
        self, module: nn.Module, params: list[nn.Parameter], config: dict[str, Any], fp32_gradients: bool
    ) -> OffloadedEngine:
        on_disk = self._config.parameters == "nvme" or (params and self._config.optimizer == "nvme")
        if self._swap is None and self._config.nvme_path is not None and on_disk:
            aio, root = load_op("AsyncIOBuilder", self._device), Path(self._config.nvme_path).expanduser()
            self._swap = Swap(root, aio, config.get("aio", {}), pinned=self._device.type == "cuda")
        return OffloadedEngine(module, params, config, self._device, fp32_gradients, self._config, self._swap)

    def choose_kernels(self, engine: OffloadedEngine, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in optimizers if self._config.optimizer != "none" else ():
            if optimizer not in self._is_host_adam:
                reason = next(filter(None, ranks.all_gather_object(host_adam.why_not(optimizer, self._device))), None)
                how = f"as it is: {reason}" if reason else "as DeepSpeedCPUAdam"
                rank_zero_info(f"dszero: {type(optimizer).__name__} runs on the host {how}")
                self._is_host_adam[optimizer] = reason is None
        engine.on_host_adam = [optimizer for optimizer, is_one in self._is_host_adam.items() if is_one]

    def close(self) -> None:
        """State that still lies in the files stays valid: it is mapped, so the kernel keeps it until it is freed."""
        if self._swap is not None:
            self._swap.close()
