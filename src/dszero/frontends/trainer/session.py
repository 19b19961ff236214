"""Sets up the `Runner` for one call of `fit`, `validate`, `test` or `predict`, and prints its summary."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_info

from dszero.config.memory import format_bytes
from dszero.config.resolve import Facts, batch_entries, conflicts
from dszero.config.settings import Settings
from dszero.distributed import ranks
from dszero.distributed.dims import ParallelDims
from dszero.errors import some
from dszero.frontends.trainer import checks, shared_batches
from dszero.frontends.trainer.facts import LoopFacts, batch_size_of
from dszero.frontends.trainer.file_sections import set_up_optimizers
from dszero.frontends.trainer.micro_batches.splitter import StepSplitter
from dszero.frontends.trainer.stepper import Stepper
from dszero.launch.hydra_job import HydraJob
from dszero.namespaces import Trainer, TrainerFn, set_device_property
from dszero.parallel.context import Context
from dszero.runner.checks import moved_weights_problems
from dszero.runner.footprint import gathering_bytes
from dszero.runner.runner import Runner
from dszero.state.params import owners
from dszero.state.view import ShardView
from dszero.utils.patching import OwnHook, replaced


class Session:
    def __init__(self, trainer: Trainer, settings: Settings, view: ShardView, dims: ParallelDims) -> None:
        self.trainer = trainer
        self.stepper: Stepper | None = None
        self._facts = LoopFacts(trainer)
        context = Context(settings, dims, trainer.strategy.root_device, view, trainer.state.fn == TrainerFn.FITTING)
        splitter = StepSplitter(trainer, settings.pipeline, view, dims.ep > 1) if dims.pp > 1 else None
        self.runner = Runner(context, self._facts, trainer.num_devices, splitter)

    def set_up(self) -> None:
        """Shards the module, builds its optimizers and checks the run. The engine starts later."""
        trainer = self.trainer
        runner = self.runner
        module = trainer.lightning_module
        ranks.raise_together(self._parallel_problems())
        runner.shard(trainer.precision_plugin.convert_module)
        set_device_property(module, runner.device)  # Even with the weights on the host.
        problems = list(checks.trainer_problems(trainer, runner.settings))
        if runner.context.training:
            self.stepper = Stepper(trainer, runner)
            problems += self._set_up_training()
        runner.prepare(problems, self.stepper.gatherers if self.stepper else ())

        undo = runner.context.undo
        if owners.has_sharded_weights(module):  # The model summary would run the model on rank 0 alone.
            undo.enter_context(replaced(module, "_example_input_array", None))
        if runner.dims.shares_batches:
            undo.enter_context(shared_batches.syncing_metrics(runner.dims))
        if self.stepper:
            undo.enter_context(replaced(trainer.precision_plugin, "clip_gradients", self.stepper.clip_gradients))
        if self.stepper and not hasattr(module, "no_sync"):  # Between steps, `trainer.model` is the module itself.
            undo.enter_context(replaced(module, "no_sync", OwnHook(runner.no_sync)))
        undo.enter_context(replaced(trainer, "_run_stage", self._start_and_run))

    def _start_and_run(self) -> Any:
        """Starts the engine after `on_fit_start` and after a checkpoint's weights load, so that the model summary and
        resuming callbacks see an ordinary module. Lightning has no hook between those and the loop's user code."""
        self.runner.start()
        return type(self.trainer)._run_stage(self.trainer)

    def _parallel_problems(self) -> Iterator[str]:
        runner = self.runner
        yield from runner.plan.problems()
        if runner.dims.pp > 1:
            yield from checks.pipeline_problems(self.trainer, dist.get_backend(), runner.context.training)
        if runner.dims.shares_batches:
            yield from shared_batches.step_problems(self.trainer.lightning_module)

    def _set_up_training(self) -> Iterator[str]:
        runner = self.runner
        settings = runner.settings
        self._facts.guess_batch_size(settings.deepspeed)
        addresses = {param: param.data_ptr() for param in runner.module.parameters()}
        yield from set_up_optimizers(self.trainer, settings.deepspeed)
        yield from moved_weights_problems(runner.view, settings, addresses)
        yield from checks.callback_problems(self.trainer, settings)
        footprint = runner.footprint()
        growth = footprint.growth(runner.module, runner.device)
        yield from checks.checkpoint_memory_problems(self.trainer, settings, footprint.whole, growth)

    def begin_training(self) -> None:
        """Completes the config and prints the summary, once the training loader exists."""
        runner = self.runner
        runner.start()
        self._check_samplers()
        self._facts.batch_size = batch_size_of(self.trainer.fit_loop._combined_loader)
        facts = runner.facts()
        ranks.raise_together(conflicts(runner.settings, facts))
        runner.engine.set_batch_size(batch_entries(facts))
        if self.trainer.is_global_zero and (hydra := HydraJob.current()):
            (hydra.folder / "deepspeed_config.json").write_text(json.dumps(runner.config, indent=2), encoding="utf-8")
        for line in self._summary(facts):
            rank_zero_info(f"dszero: {line}")

    def begin_evaluation(self, batches: Sequence[int | float]) -> None:
        self.runner.start()
        self._check_samplers()
        self.runner.begin_evaluation(batches)

    def _check_samplers(self) -> None:
        if self.runner.dims.shares_batches:
            loader = self.trainer._active_loop._combined_loader  # type: ignore[union-attr]
            ranks.raise_together(shared_batches.sampler_problems(loader.flattened if loader else [], self.runner.dims))

    def _summary(self, facts: Facts) -> Iterator[str]:
        runner = self.runner
        settings = runner.settings
        size = runner.dims.world_size
        footprint = runner.footprint()
        batch = facts.batch_size * facts.ranks * facts.accumulation if facts.batch_size else "unknown"
        yield (
            f"ZeRO stage {settings.stage}, {size} {runner.device.type} rank{'s' * (size > 1)}, "
            f"precision {facts.precision}, global batch {batch}"
        )
        yield from footprint.describe(settings)
        yield from runner.plan.describe()
        yield from runner.schedule.describe(facts.batch_size)
        if self.stepper and self.stepper.gatherers:
            yield (
                f"gradients are all-gathered for {some(self.stepper.gatherers)}, which takes "
                f"{format_bytes(gathering_bytes(settings, footprint.whole))} on each rank at every step. "
                "To save that, use dszero.tensors and set gather_gradients=False."
            )
