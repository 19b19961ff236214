"""Limits ZeRO-3's own `linear`, which replaces torch's so that autograd does not keep the all-gathered weight."""

import inspect
from typing import Any

import torch
from torch import Tensor

from dszero.state.unguarded import runs_unguarded
from dszero.utils.patching import Changes, replaced
from dszero.zero.patches.registry import patch


@patch
def linear_for_any_input() -> Changes:
    """The engine's `linear` serves only real, dense matrices. A Transformer's fast path gives it a nested tensor."""
    from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3 as Linear

    theirs = Linear.apply

    def apply(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        is_usual = not features.is_nested and features.layout == weight.layout == torch.strided and weight.ndim == 2
        return (theirs if is_usual and not weight.is_complex() else torch._C._nn.linear)(features, weight, bias)

    yield replaced(Linear, "apply", staticmethod(torch.compiler.disable(apply)))
    yield replaced(Linear.forward, "__signature__", inspect.signature(Linear.forward))  # torch asks in each call.
    # It saves the parameter itself, and a tensor-parallel shard is still guarded in backward.
    yield replaced(Linear, "backward", staticmethod(runs_unguarded(Linear.backward)))
