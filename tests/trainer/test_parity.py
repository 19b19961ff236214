"""The promise: the results of DDP."""

import itertools
import logging

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.core.hooks import ModelHooks
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.support.training import (
    DDP,
    WIDTH,
    Net,
    Recorder,
    assert_close,
    assert_trains_as,
    dataset,
    every_stage,
    fit,
    hooks,
)

pytestmark = [pytest.mark.ranks]


@every_stage
def test_groups_and_tied_and_frozen_weights(stage):
    assert_trains_as(DDP, stage)


@every_stage
@pytest.mark.ranks(3)
def test_three_ranks(stage):
    assert_trains_as(DDP, stage, accumulate_grad_batches=2, gradient_clip_val=0.3)


@every_stage
@pytest.mark.ranks(1)
def test_one_rank(stage):
    assert_trains_as(DDP, stage, accumulate_grad_batches=2, gradient_clip_val=0.3, validate=True)


@every_stage
def test_short_last_window(stage):
    model, _ = assert_trains_as(DDP, stage, accumulate_grad_batches=4, batches=6, max_epochs=3)
    assert model.trainer.global_step == 6


@every_stage
def test_accumulation_scheduler_and_max_steps(stage):
    schedule = {0: 3, 1: 1, 2: 2}
    flags = {"batches": 4, "max_epochs": 5, "max_steps": 7}
    model, _ = assert_trains_as(DDP, stage, callbacks=lambda: [GradientAccumulationScheduler(schedule)], **flags)
    assert model.trainer.global_step == 7


@every_stage
@pytest.mark.parametrize(("algorithm", "limit"), [("norm", 0.1), ("value", 0.002)])
def test_clipping(stage, algorithm, limit):
    model, _ = assert_trains_as(DDP, stage, gradient_clip_val=limit, gradient_clip_algorithm=algorithm)
    assert model.trainer.strategy.clipped


@every_stage
def test_every_rank_starts_from_the_weights_of_rank_0(stage):
    assert_trains_as(DDP, stage, lambda: Net(seed=dist.get_rank()))


class WithBatchNorm(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(53)


@every_stage
@pytest.mark.parametrize("window", [1, 2])
def test_buffers_on_each_rank(stage, window):
    flags = {"validate": True, "num_sanity_val_steps": 1, "accumulate_grad_batches": window}
    actual, expected = assert_trains_as(DDP, stage, WithBatchNorm, **flags)
    assert_close(actual.trainer.callback_metrics, expected.trainer.callback_metrics)


class WithBranch(Net):
    def __init__(self, by_rank=False):
        super().__init__()
        self.sometimes, self.never, self.by_rank = nn.Linear(WIDTH, 1), nn.Linear(3, 3), by_rank

    def training_step(self, batch, batch_idx):
        used = (batch_idx + self.by_rank * self.global_rank) % 3 == 0
        return self.loss(batch) + (self.sometimes(self.embed(batch[0])).square().mean() if used else 0)


@every_stage
@pytest.mark.parametrize("window", [1, 2])
def test_parameters_unused_in_a_step_do_not_move(stage, window):
    assert_trains_as(DDP, stage, WithBranch, batches=6, accumulate_grad_batches=window)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_parameters_used_on_some_ranks(stage):
    assert_trains_as(DDP, stage, lambda: WithBranch(by_rank=True), batches=6)


class Scheduled(Net):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def configure_optimizers(self):
        optimizer, schedulers = super().configure_optimizers(), torch.optim.lr_scheduler
        if self.kind == "step":  # This one moves the betas too.
            scheduler = schedulers.OneCycleLR(
                optimizer, [0.03, 0.05], total_steps=self.trainer.estimated_stepping_batches
            )
        elif self.kind == "epoch":
            scheduler = schedulers.StepLR(optimizer, 1, 0.5)
        else:
            scheduler = schedulers.ReduceLROnPlateau(optimizer, mode="max", patience=0)
        interval = "step" if self.kind == "step" else "epoch"
        return [optimizer], [{"scheduler": scheduler, "interval": interval, "monitor": "val_loss"}]


@every_stage
@pytest.mark.parametrize("kind", ["step", "epoch", "plateau"])
def test_schedulers(stage, kind):
    models = assert_trains_as(
        DDP, stage, lambda: Scheduled(kind), max_epochs=3, validate=True, accumulate_grad_batches=2
    )
    actual, expected = ([group["lr"] for group in model.trainer.optimizers[0].param_groups] for model in models)
    assert actual == expected != [0.01, 0.02]


class Traced(Net):
    """Records each hook of its own, of a callback, of a submodule, of a parameter and of the optimizer."""

    def __init__(self):
        super().__init__()
        self.calls = []
        names = [name for name in vars(ModelHooks) if name.startswith("on_")]
        for name in [
            *names,
            "backward",
            "optimizer_step",
            "optimizer_zero_grad",
            "configure_gradient_clipping",
            "setup",
        ]:
            setattr(self, name, self._noting(name, getattr(self, name)))
        self.register_forward_pre_hook(self._noting("own forward"))
        self.hidden.register_forward_hook(self._noting("hidden forward"))
        self.hidden.weight.register_hook(self._noting("gradient"))

    def _noting(self, name, function=lambda *_, **__: None):
        def noted(*args, **kwargs):
            self.calls.append(name)
            return function(*args, **kwargs)

        return noted

    def configure_callbacks(self):
        names = [name for name in vars(L.Callback) if name.startswith("on_")]
        return L.pytorch.callbacks.LambdaCallback(**{name: self._noting(f"callback {name}") for name in names})

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_pre_hook(self._noting("before step"))
        optimizer.register_step_post_hook(self._noting("after step"))
        return optimizer


@every_stage
def test_hooks_run_as_often_and_in_the_same_order(stage):
    actual, expected = assert_trains_as(
        DDP, stage, Traced, validate=True, num_sanity_val_steps=1, accumulate_grad_batches=2
    )
    assert actual.calls == expected.calls
    actual.calls.clear()
    actual(torch.tensor([1])).sum().backward()
    assert actual.calls == ["own forward", "hidden forward", "gradient"]


class Logging(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("own", loss)
        return {"loss": loss, "count": 3, "text": "kept"}


@every_stage
def test_logged_values(stage):
    actual, expected = Recorder(), Recorder()
    for strategy, logger in ((stage, actual), (DDP, expected)):
        fit(strategy, Logging(), logger=logger, log_every_n_steps=1, accumulate_grad_batches=2, validate=True)
    assert len(actual.values["loss_step"]) == 4
    assert_close(actual.values, expected.values)


class Stream(IterableDataset):
    def __iter__(self):
        batches = DataLoader(dataset(60), 6)
        return itertools.islice(batches, dist.get_rank(), None, dist.get_world_size())


@every_stage
def test_iterable_data_without_a_batch_size(stage):
    data = DataLoader(Stream(), batch_size=None)
    assert_close(fit(stage, data=data, accumulate_grad_batches=2), fit(DDP, data=data, accumulate_grad_batches=2))


class Manual(Net):
    """Accumulates over two batches, and clips."""

    def __init__(self, defer):
        super().__init__()
        self.automatic_optimization, self.defer = False, defer

    def training_step(self, batch, batch_idx):
        optimizer, steps = self.optimizers(), batch_idx % 2 == 1
        with optimizer.toggle_model(sync_grad=steps or not self.defer):
            self.manual_backward(self.loss(batch))
        if steps:
            self.clip_gradients(optimizer, 0.2, "norm")
            optimizer.step()
            optimizer.zero_grad(set_to_none=batch_idx == 1)


@every_stage
@pytest.mark.parametrize("defer", [False, True])
def test_manual_optimization(stage, defer):
    assert_trains_as(DDP, stage, lambda: Manual(defer), batches=4)


ENGINE_SETTINGS = [
    (0, {"prescale_gradients": True, "gradient_predivide_factor": 2}),
    (1, {"zero_optimization": {"overlap_comm": True, "reduce_bucket_size": 1000}}),
    (1, {"zero_optimization": {"contiguous_gradients": False, "reduce_scatter": False}}),
    (2, {"zero_optimization": {"overlap_comm": True, "round_robin_gradients": True, "allgather_bucket_size": 1000}}),
    (2, {"zero_optimization": {"contiguous_gradients": False, "parameter_alignment": False}}),
    (2, {"zero_optimization": {"use_multi_rank_bucket_allreduce": False, "allgather_partitions": False}}),
    (2, {"wall_clock_breakdown": True, "steps_per_print": 1, "comms_logger": {"enabled": True}}),
    (3, {"zero_optimization": {"stage3_param_persistence_threshold": 0, "sub_group_size": 1000}}),
    (3, {"zero_optimization": {"overlap_comm": False, "reduce_scatter": False, "contiguous_gradients": False}}),
    (3, {"zero_optimization": {"leaf_module": {"names": ["module.hidden"]}, "stage3_max_reuse_distance": 0}}),
    (3, {"wall_clock_breakdown": True, "zero_optimization": {"memory_efficient_linear": False}}),
]


@pytest.mark.parametrize(("stage", "config"), ENGINE_SETTINGS)
def test_engine_settings_leave_the_result_alone(stage, config):
    flags = {"batches": 6, "accumulate_grad_batches": 2, "validate": True}
    assert_trains_as(DDP, stage, WithBranch, {"deepspeed": config}, **flags)


def test_the_engines_log_settings_end_with_the_run():
    import deepspeed

    def state():
        logger = deepspeed.utils.logger
        return deepspeed.comm.comm.comms_logger.enabled, logger.level, [each.level for each in logger.handlers]

    before, during = state(), []
    settings = {"deepspeed": {"comms_logger": {"enabled": True}, "log_level": "ERROR"}}
    fit(2, Net(), settings, callbacks=[hooks(on_train_start=lambda *_: during.append(state()))])
    assert during[0][:2] == (True, logging.ERROR)
    assert state() == before
