"""Registers the strategy's names with Lightning, which has no entry point for strategies."""

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from lightning.pytorch.strategies import StrategyRegistry

from dszero.errors import ConfigError
from dszero.frontends.trainer.joining import OTHER_PACKAGE
from dszero.frontends.trainer.strategy import DSZeroStrategy

_SETTINGS_OF_NAME: dict[str, dict[str, Any]] = {
    "dszero": {},
    **{f"dszero_stage_{stage}": {"stage": stage} for stage in range(4)},
    "dszero_notebook": {"start_method": "fork"},
    "dszero_auto": {"stage": "auto"},
    "dszero_stage_2_offload": {"stage": 2, "offload": {"optimizer": "cpu"}},
    "dszero_stage_3_offload": {"stage": 3, "offload": {"optimizer": "cpu", "parameters": "cpu"}},
}
_OTHER_REGISTRY = "pytorch_lightning.strategies"


def register() -> None:
    for name, settings in _SETTINGS_OF_NAME.items():
        StrategyRegistry.register(name, DSZeroStrategy, "DeepSpeed ZeRO, with DDP's results", override=True, **settings)
    if _OTHER_REGISTRY in sys.modules:
        _explain_in(sys.modules[_OTHER_REGISTRY])
    else:
        sys.meta_path.insert(0, _WhenImported())


def _explain_in(strategies: ModuleType) -> None:
    """Registers a clear error in `pytorch_lightning`, whose Trainer would only say that the name is invalid."""
    strategies.Strategy.register(DSZeroStrategy)
    for name in _SETTINGS_OF_NAME:
        strategies.StrategyRegistry.register(name, _refuse, override=True)


def _refuse() -> NoReturn:
    raise ConfigError(OTHER_PACKAGE)


class _WhenImported(importlib.abc.MetaPathFinder):
    """Waits for the user to import `pytorch_lightning`, since importing it here would cost everyone a second."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != _OTHER_REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(fullname)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_explain(module: ModuleType) -> None:
                execute(module)
                _explain_in(module)

            spec.loader.exec_module = execute_and_explain  # type: ignore[method-assign]
        return spec
