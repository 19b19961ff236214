"""A released import path of `DSZeroStrategy`."""

from dszero.frontends.trainer.strategy import DSZeroStrategy

__all__ = ["DSZeroStrategy"]
