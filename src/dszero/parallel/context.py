"""What a transform or a schedule knows of the run, and where it registers its hooks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from dszero.config.settings import Settings
from dszero.distributed.dims import ParallelDims
from dszero.distributed.order import CollectiveOrder
from dszero.state.params import owners
from dszero.state.view import ShardView
from dszero.zero.engine import Engine, engine_of


@dataclass
class Context:
    settings: Settings
    dims: ParallelDims
    device: torch.device
    view: ShardView
    training: bool
    """False in a run that only evaluates or predicts."""
    order: CollectiveOrder = field(default_factory=CollectiveOrder)
    undo: ExitStack = field(default_factory=ExitStack)
    """Closes when the run stops, and leaves the module as the user built it."""
    is_gathered_for_evaluation: bool = False
    """Whether every rank holds all weights, for an evaluation with unequal numbers of batches."""

    after_engine_start: list[Callable[[Engine], None]] = field(default_factory=list)
    around_forward: list[Callable[[Any, bool], AbstractContextManager[None]]] = field(default_factory=list)
    """Each gets the batch, and whether the step trains."""
    around_backward: list[Callable[[], AbstractContextManager[None]]] = field(default_factory=list)
    leaf_modules: Callable[[], list[nn.Module]] = list
    """The modules whose weights ZeRO-3 all-gathers at once."""
    compile_report: Callable[[], dict[str, Any]] = dict

    @property
    def engine(self) -> Engine | None:
        return engine_of(self.view)

    @property
    def couples_data_parallel_ranks(self) -> bool:
        """Whether each forward communicates with ranks that have other batches."""
        return self.settings.gathers_weights or self.dims.ep > 1

    def needs_all_ranks(self, module: nn.Module) -> bool:
        return self.dims.world_size > 1 and not owners.is_complete(module)
