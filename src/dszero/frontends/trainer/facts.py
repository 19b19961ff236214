"""Reads the training loop's settings from the Trainer and its data loader."""

from typing import Any

from dszero.config.document import Document
from dszero.config.resolve import BATCH_KEYS, Facts
from dszero.config.validate import AUTO
from dszero.namespaces import Trainer, namespace_of


class LoopFacts:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.batch_size: int | None = None

    def __call__(self) -> Facts:
        trainer = self._trainer
        return Facts(
            precision=trainer.precision,
            accumulation=trainer.accumulate_grad_batches,
            clip_value=trainer.gradient_clip_val or 0.0,
            clip_algorithm=getattr(trainer.gradient_clip_algorithm, "value", "norm"),
            batch_size=self.batch_size,
        )

    def guess_batch_size(self, document: Document) -> None:
        """Estimates the batch size before the loader exists. Calls the user's hook only if `document` sets a size."""
        source = self._trainer.fit_loop._data_source
        is_stated = any(document.get(key, AUTO) != AUTO for key in BATCH_KEYS)
        self.batch_size = batch_size_of(source.dataloader()) if is_stated or not source.is_module() else 1


def batch_size_of(loaders: Any) -> int | None:
    """Returns the per-rank batch size, or None unless all loaders report the same one."""
    kind = namespace_of(loaders).utilities.CombinedLoader
    combined = loaders if isinstance(loaders, kind) else kind(loaders)
    sizes = {
        getattr(getattr(loader, "batch_sampler", None), "batch_size", getattr(loader, "batch_size", None))
        for loader in combined.flattened
    }
    size = sizes.pop() if len(sizes) == 1 else None
    return size if isinstance(size, int) else None
