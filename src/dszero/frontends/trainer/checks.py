"""What is wrong with a run before it starts. Each function yields problems for one `ConfigError`."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch.optim import Optimizer

from dszero.checkpoint.full import AtomicCheckpointIO
from dszero.config.memory import StateBytes, format_bytes
from dszero.config.settings import Settings
from dszero.config.validate import AUTO
from dszero.errors import some
from dszero.frontends.trainer.facts import DTYPE_NAMES
from dszero.runner.replication import ignored_by_ddp
from dszero.state.elementwise import wraps_another
from dszero.state.gradients import parameters_of
from dszero.state.params.zero3 import shape_of
from dszero.state.view import ShardView
from dszero.zero import capacity

_HOST = torch.device("cpu")


def trainer_problems(trainer: Trainer, settings: Settings) -> Iterator[str]:
    if (device := trainer.strategy.root_device.type) not in ("cpu", "cuda"):
        yield f"accelerator={device!r} is not supported. Use 'cuda' or 'cpu'."
    plugin = type(trainer.precision_plugin)
    for name in ("optimizer_step", "clip_gradients", "clip_grad_by_norm", "clip_grad_by_value"):
        if getattr(plugin, name) not in (getattr(Precision, name), getattr(MixedPrecision, name)):
            yield f"{plugin.__name__}.{name} would not run: dszero steps and clips the shards. Use the module's hooks."
    if settings.checkpoint.format == "sharded" and not isinstance(trainer.strategy.checkpoint_io, AtomicCheckpointIO):
        yield (
            f"checkpoint.format='sharded' would pass over the plugin {type(trainer.strategy.checkpoint_io).__name__}, "
            "which writes from one rank. Remove the plugin, or use format='full'."
        )


def callback_problems(trainer: Trainer, settings: Settings) -> Iterator[str]:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        name = type(callback).__name__
        averages = isinstance(callback, WeightAveraging | StochasticWeightAveraging)
        if averages and settings.shards_weights:
            yield f"{name} needs whole weights, and {settings.sharding} shards them. Use dszero.callbacks.ShardedEMA."
        key = "gradient_accumulation_steps"
        if isinstance(callback, GradientAccumulationScheduler) and settings.deepspeed.get(key, AUTO) != AUTO:
            yield f'{settings.deepspeed.where(key)} conflicts with {name}. Set the key to "auto".'
        if isinstance(callback, ModelCheckpoint) and settings.checkpoint.async_save:
            if callback.save_last == "link":
                yield "checkpoint.async_save would let save_last='link' point at nothing yet. Use save_last=True."
            unique = not callback.filename or "{step" in callback.filename or "{epoch" in callback.filename
            if not unique and callback.save_top_k not in (0, 1):
                yield (
                    f"checkpoint.async_save would let {name} reuse the name of a save that is still running. "
                    "Put {step} in its filename."
                )


def model_problems(trainer: Trainer) -> Iterator[str]:
    module = trainer.lightning_module
    trained = {name: param for name, param in module.named_parameters() if param.requires_grad}
    if not trained:
        yield "No parameter of the module requires a gradient. Unfreeze one."
    example = {param.dtype: name for name, param in reversed(trained.items())}
    if len(example) > 1 or not example.keys() <= DTYPE_NAMES.keys():
        found = ", ".join(f"{name} is {dtype}" for dtype, name in example.items())
        yield f"The parameters that train must all be float32, bfloat16 or float16, but {found}. Cast them to one type."
    for name, child in module.named_modules():
        if (
            isinstance(child, torch.nn.Embedding | torch.nn.EmbeddingBag)
            and child.sparse
            and child.weight.requires_grad
        ):
            yield f"{name}: sparse gradients cannot be sharded. Set sparse=False."
    if ignored := ignored_by_ddp(module) & dict(module.named_parameters()).keys():
        yield f"_ddp_params_and_buffers_to_ignore: parameters cannot differ by rank. Remove {some(sorted(ignored))}."


def layout_problems(module: torch.nn.Module, settings: Settings) -> Iterator[str]:
    stage = settings.sharding
    first_at: dict[int, tuple[str, bool]] = {}
    for name, param in module.named_parameters():
        if settings.shards_weights and not shape_of(param).numel():
            yield f"{name} has no elements, which {stage} cannot partition. Make it a buffer."
        elif settings.shards_state and param.data_ptr():
            first, trains = first_at.setdefault(param.data_ptr(), (name, param.requires_grad))
            if first != name and (trains or param.requires_grad):
                yield f"{name} shares memory with {first}, and {stage} would part them. Make them one Parameter."
    for name, child in module.named_modules() if settings.gathers_weights else ():
        if isinstance(child, torch.jit.ScriptModule):
            yield f"{name} is scripted, so {stage} cannot gather for it. Leave it plain, or use stage=2."
            return


def unwrapped(optimizer: Any) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer


def optimizer_problems(trainer: Trainer, settings: Settings) -> Iterator[str]:
    for optimizer in trainer.optimizers if settings.optimizer_sharding == "elementwise" else ():
        if wraps_another(optimizer := unwrapped(optimizer)):
            yield (
                f"optimizer_sharding='elementwise': {type(optimizer).__name__} wraps another optimizer, which would "
                "not see the slices. Remove the setting."
            )


def moved_weights_problems(view: ShardView, settings: Settings, addresses: dict[Any, int]) -> Iterator[str]:
    """`addresses` are those of the weights before the optimizers were built."""
    for optimizer in view.optimizers if settings.shards_state else ():
        moved = [param for param in parameters_of(optimizer) if addresses.get(param) not in (None, param.data_ptr())]
        if moved and not view.is_elementwise(optimizer):
            yield (
                f"{type(optimizer).__name__} has moved {some(view.names(moved))} into a buffer of its own, and the "
                "engine will move them out again. Turn that option of the optimizer off."
            )


def replication_problems(trainer: Trainer, names: list[str], needed: int, to_come: int) -> Iterator[str]:
    """`needed` is what the optimizers `names` gather for a step."""
    if names and needed > (free := capacity.free_bytes(trainer.strategy.root_device) - to_come):
        yield (
            f"optimizer_sharding: {some(names)} steps whole tensors, which needs {format_bytes(needed)} a rank beside "
            f"its state, and {format_bytes(max(free, 0))} will be free. If it works element by element, set "
            "optimizer_sharding='elementwise'. Else use an optimizer such as AdamW."
        )


def memory_problems(
    trainer: Trainer, settings: Settings, state: StateBytes, to_come: int, gatherers: list[str]
) -> Iterator[str]:
    """`to_come` is what this rank's state will yet grow by. `gatherers` names whatever asks for whole gradients."""
    device = trainer.strategy.root_device
    if gatherers and (needed := gathering_bytes(settings, state)) > (free := capacity.free_bytes(device) - to_come):
        yield (
            f"gather_gradients: {some(gatherers)} needs {format_bytes(needed)} a rank for whole gradients, and "
            f"{format_bytes(max(free, 0))} will be free. Set gather_gradients=False, and use dszero.tensors.norm, "
            ".read and .update_grads, self.clip_gradients, or dszero.callbacks.GradientMonitor."
        )
    if settings.checkpoint.format == "full" and trainer.is_global_zero and trainer.checkpoint_callbacks:
        copies = settings.checkpoint.async_save
        with_optimizer = not all(getattr(each, "save_weights_only", False) for each in trainer.checkpoint_callbacks)
        weights = state.gradients if settings.checkpoint.exclude_frozen else state.weights
        needed = weights * (settings.shards_weights or copies)
        needed += state.optimizer * (with_optimizer and (settings.shards_state or copies))
        free = capacity.free_bytes(_HOST) - (to_come * trainer.num_devices if device == _HOST else 0)
        if needed > max(free, 0):
            yield (
                f"checkpoint.format='full' gathers {format_bytes(needed)} on rank 0's host, where "
                f"{format_bytes(max(free, 0))} will be free. Set checkpoint.format='sharded'."
            )


def gathering_bytes(settings: Settings, state: StateBytes) -> int:
    """A hook that sees whole gradients sees whole weights too."""
    return state.gradients + state.weights * settings.shards_weights
