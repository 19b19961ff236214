"""Parameters that only some ranks use, or use in another order."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import dszero
from tests.support.training import DDP, WIDTH, Net, assert_trains_as, fit

SMALL_BUCKETS = {"reduce_bucket_size": 3000}


class Routed(Net):
    """`route` gives the experts of a step and a rank. The large ones are gathered at stage 3."""

    def __init__(self, route):
        super().__init__()
        sizes = (7, 1100, 31, 1100)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, size), nn.Linear(size, WIDTH)) for size in sizes)
        self.route = route

    def training_step(self, batch, batch_idx):
        features = self.embed(batch[0])
        for index in self.route(batch_idx, self.global_rank):
            features = features + torch.tanh(self.experts[index](features))
        return self.loss(batch) + features.square().mean()


def at_random(step, rank):
    """Stretches of steps that are alike, in which the ranks come to count on an order, and then a surprise."""
    draws = random.Random(step * 100 + rank if step % 5 == 4 else step // 10)
    return draws.sample(range(4), draws.randint(0, 4))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("stage", "zero", "offload", "window"),
    [
        (1, {"overlap_comm": True}, "none", 2),
        (2, {}, "none", 1),
        (2, {"overlap_comm": True}, "none", 2),
        (2, {}, "cpu", 1),
    ],
)
def test_stages_1_and_2_train_as_ddp(stage, zero, offload, window):
    class Fused(Routed):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.groups(), lr=0.01, eps=1e-2, fused=True)

    settings = {"deepspeed": {"zero_optimization": SMALL_BUCKETS | zero}, "offload": {"optimizer": offload}}
    flags = {"batches": 21, "max_epochs": 1, "accumulate_grad_batches": window}
    assert_trains_as(DDP, stage, lambda: Fused(at_random), settings, **flags)


@pytest.mark.ranks
def test_stage_3_trains_as_ddp_if_all_ranks_change_together():
    assert_trains_as(DDP, 3, lambda: Routed(lambda step, _: at_random(step, 0)), batches=16, max_epochs=1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("usual", "other"), [([1], [3]), ([0], [0, 3]), ([1, 3], [1]), ([1, 3], [3, 1])])
def test_stage_3_names_them(usual, other):
    with pytest.raises(dszero.ShardError, match=r"on some ranks only.* uses experts\.3\.0\.weight"):
        fit(3, Routed(lambda _, rank: other if rank else usual))


class Choice(nn.ModuleList):
    def forward(self, features, pack=lambda result: result):
        return pack(self[dist.get_rank() % 2](features))


class WithLeaf(Routed):
    def __init__(self, call):
        super().__init__(None)
        self.experts, self.call = Choice(self.experts), call
        self.experts[0][0], self.experts[0][1] = nn.Linear(WIDTH, 53), nn.Linear(53, WIDTH)
        if call == "tied to a weight outside":
            self.experts[0][0].weight = self.hidden.weight

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + CALLS[self.call](self.experts, self.embed(batch[0])).square().mean()


CALLS = {
    "once": lambda leaf, features: leaf(features),
    "twice": lambda leaf, features: leaf(leaf(features)),
    "with an input that needs no gradient": lambda leaf, features: leaf(features.detach()),
    "first without, then with one": lambda leaf, features: leaf(leaf(features.detach())),
    "by keyword": lambda leaf, features: leaf(features=features),
    "for a dict": lambda leaf, features: leaf(features, lambda result: {"result": result})["result"],
    "tied to a weight outside": lambda leaf, features: leaf(features),
    "recomputed": lambda leaf, features: checkpoint(leaf, features, use_reentrant=False),
    "recomputed, reentrant": lambda leaf, features: checkpoint(leaf, features, use_reentrant=True),
}
LEAF = {"deepspeed": {"zero_optimization": {"leaf_module": {"name_suffixes": ["experts"]}, **SMALL_BUCKETS}}}


@pytest.mark.ranks
@pytest.mark.parametrize("call", CALLS)
def test_stage_3_trains_them_inside_a_leaf_module(call):
    assert_trains_as(1 if "reentrant" in call else DDP, 3, lambda: WithLeaf(call), LEAF)


@pytest.mark.ranks
def test_a_leaf_modules_weight_that_no_rank_uses_does_not_decay():
    zero = LEAF["deepspeed"]["zero_optimization"] | {"reduce_bucket_size": 10**7}
    assert_trains_as(DDP, 3, lambda: WithLeaf("once"), {"deepspeed": {"zero_optimization": zero}})


class ReachingIn(WithLeaf):
    def training_step(self, batch, batch_idx):
        features = self.embed(batch[0]) + self.experts[0][1].bias
        return self.experts(features).square().mean()


@pytest.mark.ranks
def test_a_weight_that_is_used_before_its_leaf_module_is_refused():
    with pytest.raises(dszero.ShardError, match="A weight of a leaf module is also used outside it"):
        fit(3, ReachingIn("once"), LEAF)
