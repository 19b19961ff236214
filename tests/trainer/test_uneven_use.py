"""Parameters that only some ranks use, or use in another order."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import dszero
from tests.support.training import DDP, WIDTH, WORDS, Net, assert_close, assert_trains_as, fit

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


ROUTES = {
    "another expert": lambda step, rank: [3] if rank else [1],
    "one more": lambda step, rank: [0, 3] if rank else [0],
    "another order": lambda step, rank: [3, 1] if rank else [1, 3],
    "at random, after a steady start": at_random,
    "skipped once, late": lambda step, rank: [] if (step, rank) == (6, 1) else [1, 3],
    "added once, late": lambda step, rank: [1, 3] if (step, rank) == (6, 0) else [],
}


def small_buckets(**zero):
    return {"deepspeed": {"zero_optimization": SMALL_BUCKETS | zero}}


@pytest.mark.ranks
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("threshold", [0, 10**5])
@pytest.mark.parametrize("route", ROUTES)
def test_stage_3_trains_as_ddp(route, threshold, window):
    settings = small_buckets(stage3_param_persistence_threshold=threshold)
    flags = {"batches": 10, "max_epochs": 1, "accumulate_grad_batches": window}
    assert_trains_as(DDP, 3, lambda: Routed(ROUTES[route]), settings, **flags)


class Multimodal(Net):
    """Skips its tower on a batch with no image, and communicates afterwards."""

    def __init__(self, way):
        super().__init__()
        self.way, self.losses = way, []
        self.tower = nn.Sequential(nn.Linear(WIDTH, 1100), nn.Tanh(), nn.Linear(1100, WIDTH))
        self.automatic_optimization = way != "manual"

    def features(self, batch, batch_idx):
        features = self.embed(batch[0])
        if batch_idx >= 4 and batch_idx % dist.get_world_size() == self.global_rank:
            return features
        if self.way == "without weights":
            return self.tower[1](features)
        if self.way == "recomputed":
            return checkpoint(self.tower, features, use_reentrant=False)
        return features @ self.tower[0].weight.T[:, :WIDTH] if self.way == "past its module" else self.tower(features)

    def training_step(self, batch, batch_idx):
        features = self.features(batch, batch_idx)
        everyones = self.all_gather(features, sync_grads=self.way == "contrastive")
        loss = self.loss(batch) + (features * everyones.mean(0)).square().mean()
        self.log("loss", loss, sync_dist=True)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        return self.optimizers().step()

    def validation_step(self, batch, batch_idx):
        self.losses.append(self.features(batch, batch_idx + 4).mean())


@pytest.mark.ranks
@pytest.mark.parametrize("leaf", [False, True])
@pytest.mark.parametrize("way", ["plain", "contrastive", "manual", "recomputed", "past its module", "without weights"])
def test_stage_3_skips_a_tower_on_some_ranks(way, leaf):
    leaves = {"leaf_module": {"name_suffixes": ["tower"]}} if leaf else {}
    settings = small_buckets(stage3_param_persistence_threshold=0, **leaves)
    flags = {"batches": 7, "max_epochs": 1, "validate": True}
    oracle = 0 if way == "contrastive" else DDP  # DDP hangs: its buckets and the loss communicate in different orders.
    actual, expected = assert_trains_as(oracle, 3, lambda: Multimodal(way), settings, **flags)
    assert_close(actual.losses, expected.losses)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("offload", ["none", "cpu"])
def test_three_ranks_take_three_ways(offload):
    settings = {**small_buckets(), "offload": {"optimizer": offload, "parameters": offload}}
    assert_trains_as(DDP, 3, lambda: Routed(at_random), settings, batches=11, max_epochs=1)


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


class Encoder(Net):
    """In evaluation, the encoder looks at its first layer's weights to choose its fast path."""

    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(WIDTH, 3 * 128), nn.Linear(3 * 128, WORDS)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 2, 1024, 0.0, batch_first=True), 2)

    def forward(self, tokens):
        padding = torch.arange(3, device=self.device) > tokens[:, None] % 3
        features = self.encoder(self.wide(self.embed(tokens)).view(-1, 3, 128), src_key_padding_mask=padding)
        return self.narrow(features[:, :1].expand(-1, 3, -1).flatten(1))


@pytest.mark.ranks
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_module_that_uses_other_weights_in_evaluation():
    actual, expected = assert_trains_as(DDP, 3, Encoder, validate=True)
    assert_close(actual.trainer.callback_metrics, expected.trainer.callback_metrics)
