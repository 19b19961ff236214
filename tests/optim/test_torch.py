"""Every class of `torch.optim` equals DDP."""

import pytest
import torch
from torch import nn, optim

from tests.support.optimizers import Stack
from tests.support.training import DDP, assert_trains_as, every_stage, sharded_stages

CLASSES = {name: kind for name, kind in vars(optim).items() if isinstance(kind, type) and kind is not optim.Optimizer}
OPTIONS = {"LBFGS": {"lr": 0.5, "max_iter": 3, "tolerance_change": 0}, "SGD": {"lr": 0.1}, "Adadelta": {}}


@pytest.mark.ranks(2)
@sharded_stages
@pytest.mark.parametrize("name", sorted(CLASSES.keys() - {"SparseAdam"}))
def test_each_class_equals_ddp(stage, name):
    def build(model):
        options = OPTIONS.get(name, {"lr": 0.01})
        options = options | {"eps": 1e-2} if "Ada" in name and name not in ("Adafactor", "Adadelta") else options
        return CLASSES[name](model.matrices() if name == "Muon" else model.parameters(), **options)

    assert_trains_as(DDP, stage, lambda: Stack(build))


class Sparse(Stack):
    """Some rows get a gradient of zero, and one is padding."""

    def __init__(self, build):
        super().__init__(build)
        self.requires_grad_(False)
        self.embed = nn.Embedding(37, 64, padding_idx=3, sparse=True)

    def loss(self, batch):
        rows = (batch[0] + self.trainer.current_epoch) % 37
        return (self.head(self.embed(rows)).square().mean(1) * (batch[1] % 3 > 0)).mean()


@pytest.mark.real_device
@pytest.mark.skipif(torch.cuda.is_available(), reason="DDP cannot reduce sparse gradients over NCCL.")
@pytest.mark.ranks(2)
@every_stage
@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
def test_sparse_gradients(stage, name):
    def make():
        return Sparse(lambda model: CLASSES[name]([model.embed.weight], lr=0.01, eps=1e-3))

    with torch.sparse.check_sparse_tensor_invariants(False):
        actual, _ = assert_trains_as(DDP, stage, make, batches=5, accumulate_grad_batches=2)
    assert actual.embed.sparse
