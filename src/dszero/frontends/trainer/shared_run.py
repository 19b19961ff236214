"""A run in which all ranks of a replica run the user's whole step on the same batch."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from torch import nn
from typing_extensions import override

from dszero.distributed import broadcast
from dszero.distributed.dims import SAME_BATCH
from dszero.frontends.trainer.shared_batches import step_problems
from dszero.runner.runner import Run


class SharedRun(Run):
    @override
    def set_up(self) -> None:
        self.dims.group(*SAME_BATCH), self.dims.group(*SAME_BATCH, on_host=True)
        self._raise(self._model_problems())
        super().set_up()

    def _model_problems(self) -> Iterator[str]:
        yield from step_problems(self.module)
        if any(isinstance(each, nn.SyncBatchNorm) for each in self.module.modules()):
            yield "SyncBatchNorm would count a batch once for each rank that shares it. Use GroupNorm or LayerNorm."

    @override
    def share_batch(self, batch: Any) -> Any:
        """Each rank has a loader of its own, which may shuffle or augment in another way. Dropout must agree too."""
        groups, is_cuda = (
            (self.dims.group(*SAME_BATCH), self.dims.group(*SAME_BATCH, on_host=True)),
            self.device.type == "cuda",
        )
        draws = _collect_rng_states(include_cuda=False), torch.cuda.get_rng_state(self.device) if is_cuda else None
        batch, (on_host, on_device) = broadcast.broadcast_in(*groups, (batch, draws), 0, self.device)
        _set_rng_states(on_host)
        if is_cuda:
            torch.cuda.set_rng_state(on_device, self.device)
        return batch
