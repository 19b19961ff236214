"""Schedule-free optimizers, which rewrite the weights in `train()` and `eval()`."""

import copy

import hydra
import pytest
import torch.distributed as dist

import dszero
from tests.optim.test_libraries import maker
from tests.support.pipelines import assert_trains_as_one_device, needs_a_device_a_rank, piped
from tests.support.training import (
    DDP,
    assert_close,
    fit,
    hooks,
    sharded_stages,
)
from tests.trainer.test_optimizers import Optimized


@pytest.mark.ranks
@sharded_stages
@pytest.mark.parametrize("name", ["schedule-free", "the library's schedule-free"])
def test_one_rank_alone_switches_to_the_final_weights_after_the_run(stage, name):
    actual, expected = (fit(each, maker(name)()) for each in (stage, DDP))
    before = copy.deepcopy(actual.state_dict())
    if dist.get_rank() == 0:
        for model in (actual, expected):
            model.optimizers().eval()
        assert not actual.head.weight.equal(before["head.weight"])
    assert_close(actual, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "offload"), [(1, {}), (2, {"optimizer": "cpu"}), (3, {})])
@pytest.mark.parametrize("name", ["schedule-free", "the library's schedule-free"])
def test_switching_keeps_the_precision_of_the_masters(stage, offload, name):
    """In fp32, `eval()` and then `train()` restore the weights but for rounding."""
    model, seen = maker(name)(), []

    def switch(*_):
        for method in (model.optimizers().train, model.optimizers().eval, model.optimizers().train):
            method()
            seen.append(dszero.tensors.read(model.head.weight))

    fit(stage, model, {"offload": offload}, precision="bf16-true", callbacks=[hooks(on_train_end=switch)])
    assert (seen[1] - seen[0]).abs().max() > 1e-4
    assert_close(seen[2], seen[0], 1e-6)
    model.optimizers().eval()
    assert_close(model.head.weight.detach().float(), seen[1], 2e-3)


@needs_a_device_a_rank
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["schedulefree.AdamWScheduleFree", "pytorch_optimizer.ScheduleFreeAdamW"])
def test_switching_in_a_pipeline(name):
    def make():
        return Optimized(lambda params: hydra.utils.get_class(name)(params, lr=0.01, eps=1e-2))

    def switches():
        def to(mode):
            return lambda trainer, _: getattr(trainer.optimizers[0], mode)()

        return [hooks(on_train_epoch_start=to("train"), on_train_epoch_end=to("eval"))]

    assert_trains_as_one_device(piped(), make, callbacks=switches)
