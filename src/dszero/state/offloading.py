"""Temporarily moves training state to the host, and restores it into the same storage."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dszero.state.host_copies import by_storage, optimizer_tensors
from dszero.state.params import zero3
from dszero.state.view import ShardView

KINDS = ("optimizer", "master", "gradients", "weights")


@contextmanager
def on_host(view: ShardView, kinds: Collection[str]) -> Iterator[None]:
    view.require_present()
    view.recall_state()
    view.send_local_writes()
    copies = by_storage(_tensors(view, kinds))
    view.offloaded_kinds = kinds
    try:
        for copy in copies:
            copy.offload(torch.empty(copy.nbytes, dtype=torch.uint8, device="cpu"))
        torch.cuda.empty_cache()
        yield
    finally:
        for copy in copies:
            copy.reload()
        view.offloaded_kinds = ()


def _tensors(view: ShardView, kinds: Collection[str]) -> list[Tensor]:
    params = list(view.module.parameters())
    found: list[Tensor] = []
    if "optimizer" in kinds:
        found += optimizer_tensors(view.optimizers)
    if "master" in kinds:
        found += view.masters.values()
    if "gradients" in kinds:
        found += [param.grad for param in params if param.grad is not None]
    if "weights" in kinds:
        found += [vars(param)["ds_tensor"] if zero3.is_partitioned(param) else param for param in params]
    return found
