"""Adaptive offload moves what its budget has no room for, and changes no result."""

import lightning as L
import pytest

import dszero
from tests.support.compiled import DEEP, Model, assert_trains_as_eager_ddp
from tests.support.training import assert_close, fit, hooks, sharded_stages

pytestmark = [pytest.mark.compiles]


def adaptive(budget):
    return {**DEEP, "offload": {"optimizer": "adaptive", "budget": budget}}


def moments(trainer):
    states = trainer.optimizers[0].state.values()
    return [dszero.tensors.held(state[key]) for state in states for key in ("exp_avg", "exp_avg_sq")]


class Watch(L.Callback):
    """Follows the storages themselves: how many of their bytes are gone at each moment of the last step."""

    needs_whole_gradients = False

    def __init__(self):
        self.storages, self.gone = [], {}

    def look(self, moment):
        self.gone[moment] = sum(size for storage, size in self.storages if not storage.nbytes())

    def on_before_backward(self, trainer, module, loss):
        self.look("forward")

    def on_after_backward(self, trainer, module):
        self.look("backward")

    def on_train_batch_end(self, trainer, *_):
        if not trainer.fit_loop._should_accumulate():
            self.storages = [(each.untyped_storage(), each.untyped_storage().nbytes()) for each in moments(trainer)]


@pytest.mark.ranks
@sharded_stages
def test_budgets_of_nothing_part_and_all_move_all_part_and_none(stage):
    def run(budget):
        flags = {"callbacks": lambda: [watches.append(Watch()) or watches[-1]], "accumulate_grad_batches": 2}
        report = assert_trains_as_eager_ddp(stage, adaptive(budget), "tied", "changing shape", validate=True, **flags)
        assert watches[-1].gone == {"forward": report["offload_moved"], "backward": 0}
        return report

    watches = []
    nothing = run(0)
    state = sum(size for _, size in watches[-1].storages)
    assert (nothing["offload_moved"], nothing["offload_kept"]) == (state, 0) and state > 0
    part = run(nothing["offload_peak"] + state // 2)
    assert 0 < part["offload_kept"] <= state // 2 and part["offload_moved"] + part["offload_kept"] == state
    assert run(None)["offload_moved"] == 0


@pytest.mark.ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_state_and_masters_are_whole_for_whoever_asks_inside_a_window(stage, tmp_path):
    def run(settings, name):
        seen = []

        def look(trainer, module, *_):
            if trainer.global_step == 1 and trainer.fit_loop._should_accumulate():
                direct = [each.clone() for each in moments(trainer)]
                trainer.save_checkpoint(tmp_path / name, weights_only=False)
                seen.extend([direct, dszero.read_checkpoint(tmp_path / name)["optimizer_states"][0]["state"]])

        def edit(trainer, module):
            if trainer.global_step:
                weight = module.core.head.weight
                seen.append(dszero.tensors.read(weight))
                dszero.tensors.write(weight, "exp_avg", 2 * dszero.tensors.read(weight, "exp_avg"))

        flags = {"precision": "bf16-true", "accumulate_grad_batches": 2, "batches": 6, "max_epochs": 1}
        model = fit(
            stage, Model(), settings, callbacks=[hooks(on_train_batch_end=look, on_after_backward=edit)], **flags
        )
        return seen, model.state_dict()

    assert_close(run(adaptive(0), "moved"), run(DEEP, "kept"), 0)


@pytest.mark.ranks
def test_a_budget_that_cannot_be_met():
    with pytest.raises(dszero.ConfigError, match=r"offload.budget=1.0 KiB cannot be met: a rank's weights"):
        fit(2, Model(), adaptive("1KiB"))
    with pytest.raises(dszero.ConfigError, match=r"offload.budget=900.0 TiB is more than"):
        fit(2, Model(), adaptive("900TiB"))
