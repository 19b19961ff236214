"""The Runner trains a plain module from a plain loop, and leaves DeepSpeed as it found it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dszero.config.resolve import Facts
from dszero.config.settings import parse_settings
from dszero.distributed.dims import ParallelDims
from dszero.parallel.context import Context
from dszero.runner.runner import Runner
from dszero.state.view import ShardView
from dszero.zero import runtime
from tests.support.training import assert_close, device

STEPS = 3


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(301, 403), nn.Tanh(), nn.Linear(403, 3))


def adam(module):
    return torch.optim.Adam(module.parameters(), lr=0.01, eps=1e-2)


def batches():
    return torch.randn(STEPS, dist.get_world_size(), 4, 301, generator=torch.Generator().manual_seed(1)).to(device())


def prepared(module, stage):
    dims = ParallelDims(world_size=dist.get_world_size(), rank=dist.get_rank())
    context = Context(parse_settings({"stage": stage}), dims, device(), ShardView(module), training=True)
    runner = Runner(context, Facts, local_ranks=dims.world_size)
    runner.shard(convert=lambda _: None)
    runner.set_optimizers([adam(module)])
    runner.prepare()
    return runner


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_loop_without_a_trainer_equals_plain_torch(stage):
    expected = model().to(device())
    optimizer = adam(expected)
    for batch in batches():
        optimizer.zero_grad()
        expected(batch).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
        optimizer.step()

    runner = prepared(actual := model(), stage)
    (optimizer,) = runner.view.optimizers
    runner.start()
    for batch in batches()[:, dist.get_rank()]:
        optimizer.zero_grad()
        loss = runner.forward(lambda root, rows: root(rows).square().mean(), batch, training=True)
        runner.backward(loss.backward, loss)
        runner.step(optimizer, lambda: None, lambda: runner.clip(optimizer, 0.1, by_value=False))
    runner.stop(healthy=True)
    assert_close(actual, expected)


def patchable():
    runtime.connect(device())
    deepspeed = runtime.import_deepspeed(device())
    zero = deepspeed.runtime.zero
    targets = deepspeed.DeepSpeedEngine, deepspeed.comm.comm.cdb, zero.utils, zero.linear.LinearFunctionForZeroStage3
    groups = deepspeed.utils.groups
    return [dict(vars(each)) for each in targets], groups._WORLD_GROUP, groups.mpu, torch.nn.functional.linear


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fails", [False, True])
def test_the_patches_are_undone_even_if_the_start_fails(fails):
    before = patchable()
    runner = prepared(model(), 3)
    if fails:
        runner.context.after_engine_start.append(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            runner.start()
    else:
        runner.start()
        assert patchable() != before
    runner.stop(healthy=not fails)
    assert patchable() == before
