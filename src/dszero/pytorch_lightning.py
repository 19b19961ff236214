"""The strategy for a Trainer that is imported from `pytorch_lightning`. dszero's callbacks work in both packages."""

from lightning_utilities.core.imports import RequirementCache
from pytorch_lightning import strategies

from dszero import callbacks
from dszero.errors import ConfigError
from dszero.frontends.trainer import launcher, multiprocess, strategy
from dszero.namespaces import bridge

__all__ = ["DSZeroStrategy", "callbacks"]

if not (_supported := RequirementCache("pytorch-lightning>=2.4,<3")):  # pip checks only the version of `lightning`.
    raise ConfigError(f"dszero does not support this pytorch_lightning. {_supported}")
strategies.launchers._SubprocessScriptLauncher.register(launcher.Launcher)


class _MultiprocessLauncher(multiprocess.MultiprocessLauncher, bridge(strategies.launchers._MultiProcessingLauncher)):  # type: ignore[misc]
    pass


class DSZeroStrategy(strategy.DSZeroStrategy, bridge(strategies.DDPStrategy)):  # type: ignore[misc]
    """`dszero.DSZeroStrategy`, derived from `pytorch_lightning`'s `DDPStrategy`."""

    multiprocess_launcher = _MultiprocessLauncher
