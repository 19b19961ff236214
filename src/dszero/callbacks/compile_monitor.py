"""A callback that logs compilation statistics."""

from typing import Any

from typing_extensions import override

from dszero.callbacks.monitor import Monitor
from dszero.errors import ConfigError
from dszero.namespaces import LightningModule, Trainer


class CompileMonitor(Monitor):
    """Logs the numbers of the strategy's `compile_report` under `compile/`."""

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        report = getattr(trainer.strategy, "compile_report", None)
        if not report:
            raise ConfigError("CompileMonitor has nothing to log. Set the strategy's compile.method, or remove it.")
        if self.is_due(trainer) and not trainer.fit_loop._should_accumulate():
            self.publish(trainer, {f"compile/{name}": value for name, value in report.items() if name != "causes"})
