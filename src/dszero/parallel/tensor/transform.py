"""Applies tensor parallelism to a module."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from dszero.parallel.context import Context
from dszero.parallel.tensor import audit
from dszero.parallel.tensor.layers import Collectives, sharded_forwards
from dszero.parallel.tensor.logits import StepLogits
from dszero.parallel.tensor.plan import TensorPlan
from dszero.parallel.tensor.weights import gathered_in_steps
from dszero.zero import runtime


def apply_tensor_parallel(
    module: nn.Module, plan: TensorPlan, context: Context, pipeline_layers: Collection[nn.Module]
) -> nn.Module:
    runtime.connect(context.device)
    logits = StepLogits(plan.dims.group("tp"), plan.dims.group("tp", on_host=True))
    context.undo.enter_context(sharded_forwards(plan, Collectives.of(plan.dims.group("tp")), logits.of))
    context.around_forward.append(lambda *_: logits.in_step())
    weights = context.undo.enter_context(ExitStack())

    def gather_in_steps(*_: object) -> None:
        weights.close()
        weights.enter_context(gathered_in_steps(plan, context.view))

    gather_in_steps()
    context.after_engine_start.append(gather_in_steps)  # A pipeline shards its weights only then.
    if context.training:
        context.undo.enter_context(audit.comparing_blocks(plan, context.view, pipeline_layers))
    is_audited = False

    @contextmanager
    def around_backward() -> Iterator[None]:
        nonlocal is_audited
        logits.meet()
        yield
        if not is_audited and context.view.readable:
            is_audited = True
            audit.require_equal_copies(plan)

    context.around_backward.append(around_backward)
    return module
