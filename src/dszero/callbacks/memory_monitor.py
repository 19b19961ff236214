"""A callback that logs memory use for each phase of the step."""

import threading
from typing import Any

import psutil
import torch
from typing_extensions import override

from dszero import tensors
from dszero.callbacks.monitor import Monitor
from dszero.namespaces import LightningModule, Trainer

_SAMPLING_SECONDS = 0.002


class MemoryMonitor(Monitor):
    """Logs `memory/{forward,backward,step}/{host,device}` at the end of each phase, the same with `_peak`, and
    `memory/{weights,gradients,optimizer}`. Values are in bytes, and are the maximum over all ranks.

    Host memory is the resident set size, sampled every 2 ms. On CUDA this resets torch's peak statistics.
    """

    def __init__(self, every_n_steps: int | None = None) -> None:
        super().__init__(every_n_steps)
        self._phase: str | None = None
        self._metrics: dict[str, int] = {}
        self._host: _HostPeak | None = None

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self.is_due(trainer):
            self._host = self._host or _HostPeak()
            self._enter(trainer, "forward")

    @override
    def on_before_backward(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._enter(trainer, "backward")

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter(trainer, "step" if pl_module.automatic_optimization else "forward")

    @override
    def on_before_optimizer_step(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._enter(trainer, "step")

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._host is None:
            return
        self._enter(trainer, None)
        for kind, size in tensors.state_bytes(pl_module, trainer.optimizers).items():
            self._note(kind, size)
        self._stop_sampling()
        if trainer.fit_loop._should_accumulate():  # Accumulated batches are logged as one step.
            return
        metrics = dict(sorted(self._metrics.items()))
        self._metrics = {}
        own = torch.tensor(list(metrics.values()), device=trainer.strategy.root_device)
        worst = trainer.strategy.reduce(own, torch.distributed.group.WORLD, reduce_op="max").tolist()
        self.publish(trainer, {f"memory/{name}": value for name, value in zip(metrics, worst, strict=True)})

    @override
    def on_exception(self, *_: Any, **__: Any) -> None:
        self._stop_sampling()

    @override
    def on_train_epoch_end(self, *_: Any, **__: Any) -> None:
        self._stop_sampling()

    def _enter(self, trainer: Trainer, phase: str | None) -> None:
        """Ends the current phase and starts `phase`."""
        if self._host is None:
            return
        device = trainer.strategy.root_device
        now = dict(zip(("host", "host_peak"), self._host.read_and_reset(), strict=True))
        if device.type == "cuda":
            now.update(device=torch.cuda.memory_allocated(device), device_peak=torch.cuda.max_memory_allocated(device))
            torch.cuda.reset_peak_memory_stats(device)
        for name, size in now.items() if self._phase else ():
            self._note(f"{self._phase}/{name}", size)
        if self._phase == "backward":
            self._note("gradients", tensors.state_bytes(trainer.lightning_module, [])["gradients"])
        self._phase = phase

    def _note(self, name: str, size: int) -> None:
        self._metrics[name] = max(size, self._metrics.get(name, 0))

    def _stop_sampling(self) -> None:
        if self._host is not None:
            self._host.stopped.set()
        self._host = self._phase = None


class _HostPeak:
    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._process = psutil.Process()
        self._peak = 0
        threading.Thread(target=self._sample, name="dszero-memory", daemon=True).start()

    def _sample(self) -> None:
        while not self.stopped.wait(_SAMPLING_SECONDS):
            now = self._process.memory_info().rss
            self._peak = max(self._peak, now)

    def read_and_reset(self) -> tuple[int, int]:
        now = self._process.memory_info().rss
        peak = max(self._peak, now)
        self._peak = now
        return now, peak
