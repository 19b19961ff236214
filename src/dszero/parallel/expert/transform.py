"""Applies expert parallelism to a module."""

from torch import nn

from dszero.parallel.context import Context
from dszero.parallel.expert.dispatch import TokenDispatcher
from dszero.parallel.expert.layers import sharded_forwards
from dszero.parallel.expert.plan import ExpertPlan
from dszero.zero import runtime


def apply_expert_parallel(module: nn.Module, plan: ExpertPlan, context: Context) -> nn.Module:
    runtime.connect(context.device)
    plan.dims.group("ep")  # Create the group now: that needs all ranks, and its first use may not have them.
    context.order.is_active = plan.dims.pp == 1  # A pipeline checks the order within each stage.
    context.undo.enter_context(sharded_forwards(plan, TokenDispatcher(plan, context).dispatch))
    return module
