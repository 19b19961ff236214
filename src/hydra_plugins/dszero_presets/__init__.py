"""Offers the groups `dszero/strategy` and `dszero/callbacks`. Every Hydra application imports this, so it is light."""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.plugins.search_path_plugin import SearchPathPlugin

from dszero_configs import callback_schema
from dszero_configs.schema import StrategyConfig


class DSZeroPresets(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="dszero", path="pkg://dszero_configs.shared")
        store = ConfigStore.instance()
        store.store("default", StrategyConfig, "dszero/strategy", package="trainer.strategy", provider="dszero")
        for name, schema in callback_schema.BY_NAME.items():
            store.store(name, {name: schema}, "dszero/callbacks", package="callbacks", provider="dszero")
