"""Moves training state to the host for a while, and brings it back to the same place."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dszero.engine import partition
from dszero.engine.host_copies import by_storage, optimizer_tensors
from dszero.engine.view import ShardView

KINDS = ("optimizer", "master", "gradients", "weights")


@contextmanager
def parked(view: ShardView, kinds: Collection[str]) -> Iterator[None]:
    view.require_present()
    view.recall_state()
    view.send_local_writes()
    copies = by_storage(_tensors(view, kinds))
    view.parked = kinds
    try:
        for copy in copies:
            copy.leave(torch.empty(copy.nbytes, dtype=torch.uint8, device="cpu"))
        torch.cuda.empty_cache()
        yield
    finally:
        for copy in copies:
            copy.come_back()
        view.parked = ()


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
        found += [vars(param)["ds_tensor"] if partition.is_partitioned(param) else param for param in params]
    return found
