"""One call of fit, validate, test or predict: its checks, and the life of its engine."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any
from unittest import mock
from weakref import WeakSet

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from dszero.config.memory import format_bytes
from dszero.config.resolve import BATCH_KEYS, Facts, batch_entries, conflicts, resolve
from dszero.config.settings import Settings
from dszero.config.validate import AUTO
from dszero.distributed import ranks
from dszero.distributed.dims import MODEL_PARALLEL, SAME_STAGE, ParallelDims
from dszero.errors import ConfigError, raise_problems, some
from dszero.frontends.trainer import checks
from dszero.frontends.trainer.facts import batch_size_of, read_facts
from dszero.frontends.trainer.file_sections import set_up_optimizers
from dszero.frontends.trainer.shared_batches import sampler_problems, syncing_across_replicas
from dszero.frontends.trainer.stepper import Stepper
from dszero.launch.hydra_job import HydraJob
from dszero.parallel.activation_checkpointing import blocks_to_recompute, recomputing
from dszero.parallel.compile import leaves
from dszero.parallel.compile.units import compiled_by_user
from dszero.parallel.expert.plan import own_ep_size_problems
from dszero.parallel.generation import generating_together
from dszero.runner import replication
from dszero.runner.footprint import Footprint, weight_bytes
from dszero.state.params import model_parallel, owners, pipeline_stage, zero3
from dszero.state.sharded_tensor import local
from dszero.state.view import ShardView
from dszero.zero import capacity
from dszero.zero.engine import Engine
from dszero.zero.offload.engine import OffloadedEngine
from dszero.zero.offload.offload import Offloading

_HOST = torch.device("cpu")


class Run:
    def __init__(self, trainer: Trainer, settings: Settings, view: ShardView, dims: ParallelDims) -> None:
        self.trainer, self.settings, self.view, self.dims = trainer, settings, view, dims
        self.module, self.device = trainer.lightning_module, trainer.strategy.root_device
        self.training = trainer.state.fn == TrainerFn.FITTING
        self.config: dict[str, Any] | None = None
        self.stepper: Stepper | None = None
        self.stage_times: list[dict[str, float]] = []
        self.is_whole = False
        """Whether partitioned weights are held whole for the evaluation that is running."""
        self._partitions_weights = settings.gathers_weights or settings.is_pipelined
        self._steps_need_all_ranks = settings.gathers_weights
        """Whether each forward communicates with ranks that have other batches."""
        self._checked: WeakSet[Optimizer] = WeakSet()
        self._offloading = Offloading(settings, self.device)
        self._batch_size: int | None = None
        self._buffers_are_due = self.training
        self._while_running, self._while_evaluating = ExitStack(), ExitStack()

    def set_up(self) -> None:
        """Bring the module to its device and check the run. The engine starts later, so that the hooks in between,
        such as the model summary's, see ordinary weights."""
        trainer, module = self.trainer, self.module
        raise_problems(own_ep_size_problems(module))
        self._lay_out_weights()
        trainer.precision_plugin.convert_module(module)
        self._move_to_device()
        replication.broadcast_weights(module)
        replication.broadcast_buffers(module)
        self.view.attach()

        problems = list(checks.trainer_problems(trainer, self.settings))
        problems += checks.layout_problems(module, self.settings)
        if self.training:
            self.stepper = Stepper(trainer, self.settings, self.view)
            self._batch_size = self._early_batch_size()
            addresses = {param: param.data_ptr() for param in module.parameters()}
            problems += set_up_optimizers(trainer, self.settings.deepspeed)
            problems += checks.moved_weights_problems(self.view, self.settings, addresses)
            problems += checks.callback_problems(trainer, self.settings)
            problems += self._training_problems()
        self._raise([*conflicts(self.settings, self._facts()), *problems])
        self._raise(self._offloading.problems(self._footprint().disk * trainer.num_devices))
        self._while_running.callback(self._offloading.close)
        if any(map(owners.owner_of, module.parameters())):  # The model summary would run the model on rank 0 alone.
            self._while_running.enter_context(mock.patch.object(module, "_example_input_array", None))
        if self.dims.shares_batches:
            self._while_running.enter_context(syncing_across_replicas(self.dims))
        self._wrap_modules()
        if self.stepper:
            scope = self._while_running
            scope.enter_context(
                mock.patch.object(trainer.precision_plugin, "clip_gradients", self.stepper.clip_gradients)
            )

    def _lay_out_weights(self) -> None:
        """An earlier run may have left them sharded in another way."""
        model_parallel.unshard(self.module)
        if self.settings.is_pipelined or not self._partitions_weights:
            zero3.unshard(self.module)
        if not self.settings.is_pipelined:
            pipeline_stage.unshard(self.module)

    def _wrap_modules(self) -> None:
        """For the length of the run, change how submodules are called. What is wrapped later lies further out."""
        if self.settings.gathers_weights:
            self._while_running.enter_context(leaves.users_graphs_as_leaves(self.module))
        if self._steps_need_all_ranks:
            self._while_running.enter_context(generating_together(self.module, self._needs_all_ranks))
        blocks = blocks_to_recompute(self.module, self.settings.activation_checkpointing)
        self._while_running.enter_context(recomputing(blocks if self.training else []))

    def _needs_all_ranks(self, module: nn.Module) -> bool:
        return self.dims.world_size > 1 and not all(
            map(owners.is_gathered, filter(owners.owner_of, module.parameters()))
        )

    def _leaves(self) -> list[nn.Module]:
        """The modules that ZeRO-3 is to gather as one."""
        return compiled_by_user(self.module)

    def _facts(self, leaves: Iterable[nn.Module] = ()) -> Facts:
        return read_facts(self.trainer, self._batch_size, self.dims, set(leaves))

    def _footprint(self) -> Footprint:
        return Footprint.of(self.trainer, self.settings, self.dims, self.view, self._parameters_here())

    def _parameters_here(self) -> list[nn.Parameter]:
        return list(self.module.parameters())

    def _move_to_device(self) -> None:
        stays = self._partitions_weights and self.device != _HOST
        if not stays or (self.settings.offload.parameters == "none" and self._fits(self.device)):
            self.module.to(self.device)
            return
        params = set(self.module.parameters())
        self.module._apply(lambda tensor: tensor if tensor in params else tensor.to(self.device))
        _update_properties(self.module, self.device, None)

    def _fits(self, device: torch.device) -> bool:
        """Whether every rank has room for whole weights, and as much again to work in."""
        sharers = self.trainer.num_devices if device == _HOST else 1
        return not ranks.any_rank(2 * weight_bytes(self.module.parameters()) * sharers > capacity.free_bytes(device))

    def _early_batch_size(self) -> int | None:
        source = self.trainer.fit_loop._data_source
        stated = any(self.settings.deepspeed.get(key, AUTO) != AUTO for key in BATCH_KEYS)
        # Calling the user's hook an extra time is worth it only to check a number. `announce` sets the true size.
        return batch_size_of(source.dataloader()) if stated or not source.is_module() else 1

    def _training_problems(self) -> list[str]:
        assert self.stepper is not None
        trainer, settings = self.trainer, self.settings
        problems = [*checks.model_problems(trainer), *checks.optimizer_problems(trainer, settings)]
        self._checked.update(self.view.optimizers)
        if self.view.engine is None:
            footprint = self._footprint()
            places, whole = footprint.places, footprint.whole
            held = places["device"].total + places["host"].total * (self.device == _HOST)
            to_come = held - sum(local(owners.stored(param)).nbytes for param in self.module.parameters())
            problems += checks.memory_problems(trainer, settings, whole, to_come, self.stepper.gatherers)
            needed = checks.gathering_bytes(settings, whole)
            problems += checks.replication_problems(trainer, list(footprint.replicated), needed, to_come)
        return problems

    def _raise(self, problems: Iterable[str]) -> None:
        raise_problems(problem for own in ranks.all_gather_object(list(problems)) for problem in own)

    def ensure_engine(self) -> None:
        """Start the engine, or start it anew if more trains than it covers. Evaluation needs one only to gather."""
        view = self.view
        outgrown = view.engine is not None and self.training and view.needs_restart()
        if self.training and (outgrown or not self._checked.issuperset(view.optimizers)):
            self._raise(self._training_problems())
        if outgrown or (view.engine is None and (self.training or self._partitions_weights)):
            if outgrown:  # The user may have added a layer.
                view.send_local_writes()
                replication.broadcast_weights(self.module)
            facts = self._facts(self._leaves())
            if self.training or facts.parameters or self.settings.is_pipelined:
                self.config = config = resolve(self.settings, facts)
                fp32_gradients = self.settings.deepspeed.get("data_types.grad_accum_dtype") == "fp32"
                params = view.trainable() if self.training else []
                view.start(lambda: self._new_engine(config, params, fp32_gradients and facts.dtype != "fp32"))
        if self.training and isinstance(view.engine, OffloadedEngine):
            self._offloading.choose_kernels(view.engine, filter(view.is_elementwise, view.optimizers))

    def _new_engine(self, config: dict[str, Any], params: list[nn.Parameter], fp32_gradients: bool) -> Engine:
        for leaf in self._leaves() if self._partitions_weights else ():
            leaves.mark_as_leaf(leaf)
        if self.settings.is_offloaded:
            return self._offloading.new_engine(self.module, params, config, fp32_gradients)
        return Engine(self.module, params, config, self.device, fp32_gradients)

    def announce(self) -> None:
        """Now that the training loader exists, complete the config and print the summary."""
        assert self.view.engine is not None and self.stepper is not None
        self._require_samplers_over_replicas()
        self._batch_size = batch_size_of(self.trainer.fit_loop._combined_loader)
        facts, stage = self._facts(), self.settings.stage
        self._raise(conflicts(self.settings, facts))
        self.view.engine.set_batch_size(batch_entries(facts))
        if self.trainer.is_global_zero and (hydra := HydraJob.current()):
            (hydra.folder / "deepspeed_config.json").write_text(json.dumps(self.config, indent=2), encoding="utf-8")
        footprint = self._footprint()
        batch = facts.batch_size * facts.ranks * facts.accumulation if facts.batch_size else "unknown"
        lines = [
            f"ZeRO stage {stage}, {self.dims.world_size} {self.device.type} rank{'s' * (self.dims.world_size > 1)}, "
            f"precision {facts.precision}, global batch {batch}",
            *footprint.describe(self.settings.is_offloaded),
            *self._describe_layout(facts),
        ]
        if self.stepper.gatherers:
            lines.append(
                f"gradients are made whole for {some(self.stepper.gatherers)}, which gathers "
                f"{format_bytes(checks.gathering_bytes(self.settings, footprint.whole))} on each rank at every step. "
                "To save that, use dszero.tensors and set gather_gradients=False."
            )
        for line in lines:
            rank_zero_info(f"dszero: {line}")

    def _describe_layout(self, facts: Facts) -> list[str]:
        return (
            [f"the ranks form {self.dims}"] if self.dims.shares_batches or self.dims.size(*MODEL_PARALLEL) > 1 else []
        )

    def _require_samplers_over_replicas(self) -> None:
        if self.dims.shares_batches:
            loader = self.trainer._active_loop._combined_loader  # type: ignore[union-attr]
            self._raise(sampler_problems(loader.flattened if loader else [], self.dims))

    def share_batch(self, batch: Any) -> Any:
        return batch

    def share_buffers(self) -> None:
        """Make rank 0's buffers those of the whole model."""

    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        view, strategy = self.view, self.trainer.strategy
        self.before_step()
        # Lightning sends a step through `strategy.model`. That is not the engine, whose forward turns off autocast.
        strategy.model = view.engine.root if view.engine and not self.is_whole else view.module
        view.in_step = True
        try:
            output = step(*args, **kwargs)
        finally:
            strategy.model, view.in_step = view.module, False
        if view.engine and not self.trainer.training:
            view.engine.layout.after_evaluation_step()
        return output

    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        assert self.stepper is not None
        return self.stepper.backward(loss, optimizer, *args, **kwargs)

    def compile_report(self) -> dict[str, Any]:
        return {}

    def before_step(self) -> None:
        self.view.send_local_writes()
        if self._buffers_are_due:
            replication.broadcast_buffers(self.module, self.dims.group(*SAME_STAGE))
        # DDP's rule: rank 0's buffers go out before the forward that follows one whose gradients were averaged.
        averaged = self.stepper is not None and self.stepper.sync and self.module.automatic_optimization
        self._buffers_are_due = averaged and torch.is_grad_enabled()

    def begin_evaluation(self, batches: list[int | float]) -> None:
        """A forward may need every rank, but the ranks may not have equally many batches."""
        self.ensure_engine()
        self._require_samplers_over_replicas()
        if not self._steps_need_all_ranks or ranks.world_size() == 1 or not self.view.params:
            return
        counts = ranks.all_gather_object(batches)
        uneven = any(count != batches for count in counts)
        if (uneven or math.inf in batches) and self._fits(self.device):
            self._while_evaluating.enter_context(
                self.view.gathered([self.module], list(self.module.parameters()), False)
            )
            self.is_whole = True
        elif uneven:
            raise ConfigError(
                f"{self.settings.sharding} needs as many batches on each rank when the model does not fit on one, but "
                f"they have {some(map(str, counts))}. Pad the data set to a multiple of the global batch."
            )

    def end_evaluation(self) -> None:
        self.is_whole = False
        self._while_evaluating.close()

    def stop(self, healthy: bool) -> None:
        """`healthy` is false where the other ranks cannot be waited for."""
        self.end_evaluation()
        with self._while_running:
            self._stop_engine(healthy or ranks.world_size() == 1)

    def _stop_engine(self, healthy: bool) -> None:
        if healthy:
            self.share_buffers()
        partitioned = any(map(owners.owner_of, self.module.parameters()))
        unshard = partitioned and healthy and self._fits(_HOST)
        self.view.stop(healthy=healthy, unshard=unshard)
        if partitioned and healthy and not unshard:
            rank_zero_warn(
                f"The model's {format_bytes(weight_bytes(self.module.parameters()))} of weights are too much for each "
                "rank to hold on the host, so they stay sharded. The Trainer can still fit, evaluate and save it, but "
                "a plain forward will raise, and state_dict() holds slices."
            )
