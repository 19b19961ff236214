"""Each fault of the bare engine that dszero mends. When one of these fails, DeepSpeed no longer needs that mend."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from dszero.zero import runtime
from tests.support.ranks import Ranks
from tests.support.training import device


@pytest.fixture(scope="module")
def apart():
    """A bare engine leaves its marks on the process."""
    ranks = Ranks(1)
    yield ranks
    ranks.stop()


def bare(stage, model=None, **more):
    torch.manual_seed(0)
    model = model or nn.Sequential(nn.Linear(400, 400), nn.LayerNorm(400), nn.Linear(400, 400))
    config = {"train_batch_size": 1, "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6}, **more}
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], 0.1)
    with runtime.starting(device(), config) as deepspeed:
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], model


def ones(dtype=torch.float32):
    return torch.ones(1, 400, device=device(), dtype=dtype)


def it_clips_unless_told_not_to():
    return bare(2)[0].gradient_clipping() == 1.0


def it_passes_over_a_misspelt_key():
    return bare(2, gradient_cliping=5)[0].gradient_clipping() != 5


def stage_0_in_bf16_takes_a_dummy_step():
    engine, _ = bare(0, bf16={"enabled": True})
    return any(state["step"] == 1 for state in engine.basic_optimizer.state.values())


def it_moves_unused_parameters():
    engine, model = bare(2)
    before = model[2].weight.clone()
    engine.backward(model[0](ones()).sum())
    engine.step()
    return not torch.equal(model[2].weight, before)


def it_undoes_an_edit_of_the_weights():
    engine, model = bare(2)
    model[0].weight.data.fill_(7)
    engine.backward(engine(ones()).sum())
    engine.step()
    return bool(model[0].weight.max() < 1)


def stage_3_computes_on_empty_tensors():
    return bare(3)[1][0].weight.norm().item() == 0


def stage_3_leaves_the_weights_empty():
    engine, model = bare(3)
    engine.destroy()
    return model[0].weight.numel() == 0


def stage_3_cannot_repeat_a_backward():
    engine, _ = bare(3, zero_optimization={"stage": 3, "stage3_param_persistence_threshold": 0})
    loss = engine(ones()).square().sum()
    engine.backward(loss, retain_graph=True)
    with pytest.raises(RuntimeError, match=r"size|shape|matrix"):
        engine.backward(loss)
    return True


def stage_3_refuses_an_array_as_output():
    model = nn.Linear(400, 1)
    model.forward = lambda _: np.zeros(1)
    with pytest.raises(TypeError, match="vars"):
        bare(3, model)[0](ones())
    return True


def stage_3_never_reduces_a_leaf_module_that_returns_a_dict():
    def is_reduced(pack):
        model = nn.Sequential(nn.Sequential(layer := nn.Linear(400, 400)))
        model[0].forward = lambda features: pack(result=layer(features))
        engine, _ = bare(3, model, zero_optimization={"stage": 3, "leaf_module": {"names": ["0"]}})
        engine.backward(tree_leaves(engine(ones().requires_grad_()))[0].sum())
        return layer.weight.grad is None

    return is_reduced(lambda result: result) and not is_reduced(dict)


FAULTS = [
    it_clips_unless_told_not_to,
    it_passes_over_a_misspelt_key,
    stage_0_in_bf16_takes_a_dummy_step,
    it_moves_unused_parameters,
    it_undoes_an_edit_of_the_weights,
    stage_3_computes_on_empty_tensors,
    stage_3_leaves_the_weights_empty,
    stage_3_cannot_repeat_a_backward,
    stage_3_refuses_an_array_as_output,
    stage_3_never_reduces_a_leaf_module_that_returns_a_dict,
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_the_fault_is_still_there(apart, fault):
    assert apart.run(fault) == [True]
