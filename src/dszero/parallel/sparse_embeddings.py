"""Runs sparse embeddings with dense gradients, which can be sharded, and notes the rows that each backward reaches."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dszero.parallel.context import Context
from dszero.state.params.record import shape_of
from dszero.utils.patching import OwnHook, replaced

Embedding = nn.Embedding | nn.EmbeddingBag


def sparse_embeddings(module: nn.Module) -> dict[str, Embedding]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Embedding) and each.sparse}


def apply_sparse_embeddings(module: nn.Module, context: Context) -> nn.Module:
    masks = context.view.sparse_rows
    for layer in sparse_embeddings(module).values() if context.training else ():
        masks[layer.weight] = torch.zeros(shape_of(layer.weight)[0], dtype=torch.uint8, device=context.device)
        context.undo.callback(masks.pop, layer.weight, None)
        context.undo.enter_context(replaced(layer, "sparse", False))
        context.undo.enter_context(layer.register_forward_hook(OwnHook(_note_rows, masks), with_kwargs=True))
    if masks:
        context.around_backward.append(functools.partial(_forgetting_cleared, masks))
    return module


def _note_rows(masks: dict[Tensor, Tensor], layer: Embedding, args: Any, kwargs: Any, output: Tensor) -> None:
    rows = (args[0] if args else kwargs["input"]).reshape(-1).long()
    mask = masks.get(layer._parameters["weight"])  # type: ignore[arg-type]

    def note(_: Tensor) -> None:
        if mask is not None:
            mask[rows if layer.padding_idx is None else rows[rows != layer.padding_idx]] = 1

    if output.requires_grad:
        output.register_hook(note)


@contextmanager
def _forgetting_cleared(masks: dict[Tensor, Tensor]) -> Iterator[None]:
    for param, mask in masks.items():
        if param.grad is None:
            mask.zero_()
    yield
