"""Defines how one step runs. `Schedule` runs it directly, and `PipelineSchedule` on micro-batches."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from dszero.distributed import broadcast
from dszero.distributed.dims import SAME_BATCH
from dszero.parallel.context import Context
from dszero.utils.patching import replaced
from dszero.utils.rng import rng_state, set_rng_state

Step = Callable[[nn.Module, Any], Any]
"""The user's step. It takes the module to call it through, and the batch."""


class Schedule:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.stage_times: list[dict[str, float]] = []
        self.expected_bubble = 0.0
        # Create the groups now: that needs all ranks, and their first use may not have them.
        if context.dims.size(*SAME_BATCH) > 1:
            context.dims.group(*SAME_BATCH)
            context.dims.group(*SAME_BATCH, on_host=True)

    def share_batch(self, batch: Any) -> Any:
        """Broadcasts the batch and RNG state among the ranks that share a batch, since their loaders may differ."""
        dims = self.context.dims
        device = self.context.device
        if dims.size(*SAME_BATCH) > 1:
            batch, state = broadcast.broadcast((batch, rng_state(device)), dims, SAME_BATCH, 0, device)
            set_rng_state(device, state)
        return batch

    def share_buffers(self) -> None:
        """Brings all of the model's buffers up to date on rank 0."""

    def forward(self, step: Step, batch: Any, training: bool, loss_scale: float | None) -> Any:
        context = self.context
        engine = context.engine
        # The step bypasses DeepSpeed's own forward, which would turn off autocast.
        root = engine.root if engine and not context.is_gathered_for_evaluation else context.view.module
        if context.order.is_active and (training or context.needs_all_ranks(context.view.module)):
            context.order.begin_step(context.steps_together)
        with replaced(context.view, "in_step", True):
            output = step(root, batch)
        if not training:
            context.order.end_step()
            if engine:
                engine.layout.after_evaluation_step()
        return output

    def backward(self, run: Callable[[], None]) -> None:
        """Leaves the step's local gradients in `p.grad`. `run` calls autograd on its loss."""
        run()

    def describe(self, batch_size: int | None) -> Iterator[str]:
        yield from ()
