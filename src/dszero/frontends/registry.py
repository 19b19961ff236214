"""Registers the strategy's names with Lightning, which has no entry point for strategies."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dszero.frontends.fabric.strategy import DSZeroStrategy as FabricStrategy
from dszero.frontends.trainer.strategy import DSZeroStrategy
from dszero.namespaces import PortableCallback, fabric, pl

_SETTINGS_OF_NAME: dict[str, dict[str, Any]] = {
    "dszero": {},
    **{f"dszero_stage_{stage}": {"stage": stage} for stage in range(4)},
    "dszero_notebook": {"start_method": "fork"},
    "dszero_spawn": {"start_method": "spawn"},
    "dszero_auto": {"stage": "auto"},
    "dszero_stage_2_offload": {"stage": 2, "offload": {"optimizer": "cpu"}},
    "dszero_stage_3_offload": {"stage": 3, "offload": {"optimizer": "cpu", "parameters": "cpu"}},
}


def register() -> None:
    _register_names(pl.strategies.StrategyRegistry, DSZeroStrategy)
    _register_names(fabric.strategies.STRATEGY_REGISTRY, FabricStrategy)
    if pl.__name__ != "pytorch_lightning":
        _when_imported("pytorch_lightning", _join_pytorch_lightning)
        _when_imported("lightning_fabric", _join_lightning_fabric)


def _register_names(registry: Any, build: Callable[..., Any]) -> None:
    for name, settings in _SETTINGS_OF_NAME.items():
        registry.register(name, build, "DeepSpeed ZeRO, with DDP's results", override=True, **settings)


def _join_pytorch_lightning(package: ModuleType) -> None:
    package.strategies.Strategy.register(DSZeroStrategy)  # It changes its class once it is in that Trainer.
    _register_names(package.strategies.StrategyRegistry, DSZeroStrategy)
    PortableCallback.__bases__ += (package.Callback,)


def _join_lightning_fabric(package: ModuleType) -> None:
    package.strategies.Strategy.register(FabricStrategy)
    _register_names(package.strategies.STRATEGY_REGISTRY, FabricStrategy)


def _when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Waits for the user to import a package, since importing it here would cost everyone a second."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """Stays in place until the import has run, since libraries also call this to see what is installed."""
        others = (finder for finder in sys.meta_path if finder is not self and fullname == self._name)
        spec = next(filter(None, (finder.find_spec(fullname, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
