"""The planner on a mesh, against real runs."""

import functools

import pytest
import torch.distributed as dist

import dszero
from tests.benchmarks.planning import MESHES, Llama, Mixtral, on_a_mesh, predicted_and_measured
from tests.support import parallel
from tests.support.parallel import batches, llama, mixtral
from tests.support.training import hooks

MODELS = {"tensor": llama, "sequence": llama, "expert": mixtral}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axis", MODELS)
@pytest.mark.parametrize("stage", [2, 3])
def test_the_predicted_state_is_what_a_rank_holds(axis, stage):
    def look(trainer, module, *_):
        held.append(sum(dszero.tensors.state_bytes(module, trainer.optimizers).values()))

    make = functools.partial(MODELS[axis], tie_word_embeddings=False, vocab_size=98)
    held, options = [], {"devices": dist.get_world_size(), "device_memory": "1GiB"}
    split, whole = (
        dszero.plan(make(), batches(3)[2], parallel=each, **options).candidates[stage] for each in ({axis: 2}, None)
    )
    parallel.train(axis, stage, make(), window=1, callbacks=[hooks(on_train_batch_end=look)])
    assert split.weights + split.gradients + split.optimizer == pytest.approx(held[-1], rel=0.02)
    assert 0 < split.activations < whole.activations * (1.2 if axis == "expert" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.ranks(MESHES[name][0])) for name in MESHES])
def test_the_predicted_peak_and_traffic_are_near_a_real_runs(name):
    assert on_a_mesh(name) == pytest.approx((1, 1), rel=0.15)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("axis", "stage"), [("tensor", 3), ("sequence", 2), ("expert", 3)])
def test_the_predicted_peak_at_another_stage(axis, stage):
    make = functools.partial(Mixtral if axis == "expert" else Llama, "12M")
    predicted, measured = predicted_and_measured(make, stage, "32-true", settings={"parallel": {axis: 2}})
    assert predicted[1] == pytest.approx(measured[1], rel=0.15)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", MODELS)
def test_the_stage_can_be_left_to_it(axis):
    parallel.assert_trains_right(axis, "auto", MODELS[axis])


def test_devices_that_the_size_does_not_divide():
    with pytest.raises(dszero.ConfigError, match=r"parallel.tensor=2 does not divide the job's 3 ranks"):
        dszero.plan(llama(), None, devices=3, parallel={"tensor": 2})
