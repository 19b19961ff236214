"""DeepSpeed ZeRO for PyTorch Lightning, with the results of DDP. Importing this registers `strategy="dszero"`."""

from dszero import callbacks, tensors
from dszero.checkpoint.reading import read_checkpoint
from dszero.config.memory_plan import MemoryPlan
from dszero.config.sections import CheckpointConfig, CompileConfig, OffloadConfig, PipelineConfig, StrategyConfig
from dszero.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    DSZeroError,
    NonFiniteError,
    PipelineError,
    ShardError,
)
from dszero.tensors import gathered, offloaded
from dszero.trainer import registry
from dszero.trainer.planning.planner import plan
from dszero.trainer.strategy import DSZeroStrategy

__all__ = [
    "CheckpointConfig",
    "CheckpointError",
    "CheckpointNotFoundError",
    "CompileConfig",
    "ConfigError",
    "DSZeroError",
    "DSZeroStrategy",
    "MemoryPlan",
    "NonFiniteError",
    "OffloadConfig",
    "PipelineConfig",
    "PipelineError",
    "ShardError",
    "StrategyConfig",
    "callbacks",
    "gathered",
    "offloaded",
    "plan",
    "read_checkpoint",
    "tensors",
]

registry.register()
