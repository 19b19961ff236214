"""The strategy for a Fabric that is imported from `lightning_fabric`."""

from lightning_fabric import strategies

from dszero.frontends.fabric import strategy
from dszero.namespaces import bridge


class DSZeroStrategy(strategy.DSZeroStrategy, bridge(strategies.DDPStrategy)):  # type: ignore[misc]
    multiprocess_launcher = strategies.launchers._MultiProcessingLauncher
