"""Applies tensor parallelism to a module."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from dszero.parallel.context import Context
from dszero.parallel.tensor import audit
from dszero.parallel.tensor.layers import sharded_forwards
from dszero.parallel.tensor.plan import TensorPlan
from dszero.zero import runtime


def apply_tensor_parallel(module: nn.Module, plan: TensorPlan, context: Context) -> nn.Module:
    runtime.connect(context.device)
    context.undo.enter_context(sharded_forwards(plan))
    if plan.is_the_users and context.training:
        context.undo.enter_context(audit.comparing_blocks(plan, context.view))
    is_audited = False

    @contextmanager
    def auditing_first_gradients() -> Iterator[None]:
        nonlocal is_audited
        yield
        if not is_audited and context.view.readable:
            is_audited = True
            audit.require_equal_copies(plan)

    context.around_backward.append(auditing_first_gradients)
    return module
