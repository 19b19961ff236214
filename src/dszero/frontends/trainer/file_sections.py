"""Applies a DeepSpeed config's `optimizer` and `scheduler` sections to a module that does not define its own."""

import functools
from collections.abc import Iterator

from torch.optim import Optimizer

from dszero.config.document import Document
from dszero.errors import ConfigError
from dszero.namespaces import LightningModule, Trainer, is_overridden, namespace_of
from dszero.zero.optim.sections import build_optimizer, build_scheduler


def lend_optimizer(module: LightningModule, document: Document) -> None:
    """Adds a temporary `configure_optimizers`, which Lightning requires before it sets up the strategy."""
    if document.get("optimizer") and not is_overridden("configure_optimizers", module):
        module.configure_optimizers = functools.partial(_from_section, module, document)  # type: ignore[method-assign]


def take_back_optimizer(module: LightningModule) -> None:
    if _is_lent(module):
        del module.configure_optimizers


def set_up_optimizers(trainer: Trainer, document: Document) -> Iterator[str]:
    """Creates the strategy's optimizers and schedulers, and yields any configuration problems."""
    strategy = trainer.strategy
    module = trainer.lightning_module
    if document.get("optimizer") and not _is_lent(module):
        yield f"{document.where('optimizer')}: configure_optimizers defines the optimizer. Remove the section."
    try:
        strategy._reset_optimizers_and_schedulers()
        strategy.setup_optimizers(trainer)
        if not document.get("scheduler"):
            return
        where = document.where("scheduler")
        if strategy.lr_scheduler_configs:
            yield f"{where}: configure_optimizers defines the scheduler. Remove the section."
        elif not module.automatic_optimization:
            yield f"{where}: under manual optimization nothing would step it. Move it to configure_optimizers."
        else:
            steps = lambda: trainer.estimated_stepping_batches  # noqa: E731
            scheduler = build_scheduler(document, strategy.optimizers[0], steps, strategy.root_device)
            config = namespace_of(trainer).utilities.types.LRSchedulerConfig(scheduler, interval="step")
            strategy.lr_scheduler_configs.append(config)
    except ConfigError as error:
        yield from error.problems


def _from_section(module: LightningModule, document: Document) -> Optimizer:
    return build_optimizer(document, module.parameters())


def _is_lent(module: LightningModule) -> bool:
    return getattr(vars(module).get("configure_optimizers"), "func", None) is _from_section
