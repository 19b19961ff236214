"""The strategy for Lightning Fabric. It works in `lightning.fabric` and in `lightning_fabric`."""

from dszero.frontends.fabric.strategy import DSZeroStrategy

__all__ = ["DSZeroStrategy"]
