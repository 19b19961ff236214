"""What a pipeline cannot run. Each function yields problems for one `ConfigError`."""

from collections.abc import Iterator

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from dszero.errors import some
from dszero.frontends.trainer.shared_batches import step_problems


def trainer_problems(trainer: Trainer, backend: str, training: bool) -> Iterator[str]:
    module = trainer.lightning_module
    if trainer.strategy.root_device.type == "cuda" and backend == "gloo":
        yield "A pipeline sends tensors from GPU to GPU, which gloo cannot. Use NCCL, with a GPU for each rank."
    if training and not module.automatic_optimization:
        yield "A pipeline runs the backward passes itself, so it needs automatic optimization. Remove either."
    if training and is_overridden("backward", module):
        yield f"{type(module).__name__}.backward would not run: a pipeline runs the backward passes. Remove it."
    if any(isinstance(each, nn.SyncBatchNorm) for each in module.modules()):
        yield "SyncBatchNorm would wait for ranks that run other stages of the pipeline. Use GroupNorm or LayerNorm."
    yield from step_problems(module)


def batch_statistics_problems(module: nn.Module) -> Iterator[str]:
    norms = [(name, each) for name, each in module.named_modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    if live := [name for name, norm in norms if norm.training or norm.running_mean is None]:
        yield (
            f"{some(live)} would take statistics of a micro-batch, not of the batch. Use GroupNorm or LayerNorm, keep "
            "it in eval mode, or set pipeline.micro_batches=1."
        )
