"""A pipeline trains as one device does."""

from collections import namedtuple

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint

import dszero
from tests.support.pipelines import (
    Block,
    Chain,
    Stack,
    assert_trains_as_one_device,
    fit_as,
    loader_of,
    needs_a_device_a_rank,
    piped,
    trainer_of,
)
from tests.support.training import ALONE, WIDTH, WORDS, Net, assert_close, dataset, device, hooks, lightning_log

pytestmark = needs_a_device_a_rank
HARD = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "validate": True}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1])
def test_two_stages_with_ties_accumulation_and_clipping(stage):
    assert_trains_as_one_device(piped(2, stage), **HARD)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("stages", "stage"), [(2, 0), (2, 1), (4, 1)])
def test_four_ranks(stages, stage):
    """At four stages, one has only frozen weights, and one has nothing in the optimizer's second group."""
    cuts = {"partition": [1, 2, 3]} if stages == 4 else {}
    assert_trains_as_one_device(piped(stages, stage, micro_batches=5, **cuts), **HARD)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true"])
@pytest.mark.parametrize("stage", [0, 1])
def test_half_precision_is_that_of_the_engine_without_a_pipeline(stage, precision):
    """The oracle has two ranks with half a batch each, and the pipeline two micro-batches."""
    settings = {"deepspeed": {"fp16": {"loss_scale": 256}}} if precision == "16-true" else None
    flags = {"precision": precision, "gradient_clip_val": 0.5, "max_epochs": 3}
    actual = fit_as(piped(2, stage, micro_batches=2), Chain(), settings, **flags)
    expected, start = fit_as(stage, Chain(), settings, **flags), Chain()
    for name, param in actual.named_parameters():
        assert param.dtype == expected.get_parameter(name).dtype
        goal = dszero.tensors.read(expected.get_parameter(name))
        moved = (goal - start.get_parameter(name).to(param.dtype)).norm()
        assert (dszero.tensors.read(param).to(goal) - goal).norm() <= 0.03 * moved
    assert dszero.tensors.read(actual.back.weight, "step") > 0


@pytest.mark.ranks(2)
def test_an_overflow_on_one_stage_skips_the_step_on_all():
    def run(layout):
        model, scaler = Chain(), torch.amp.GradScaler(device().type, init_scale=256.0)
        model.back.bias.register_hook(lambda grad: grad * (torch.inf if model.global_step == 1 else 1))
        fit_as(layout, model, plugins=[MixedPrecision("16-mixed", device().type, scaler)], max_epochs=1)
        assert scaler.get_scale() == 128
        return model

    actual = run(piped(micro_batches=1))
    assert_close(actual, run(ALONE))
    assert dszero.tensors.read(actual.embed.weight, "step") == 2


class Residual(Stack):
    def forward(self, tokens):
        x = F.dropout(self.embed(tokens) * 2, 0.0).unsqueeze(1)
        for block in self.blocks:
            x = x + block(x) * x.new_ones(1).type_as(x)
        return self.head(x.squeeze(1)) / 8


State = namedtuple("State", "x positive aux")


class Carrying(Block):
    def forward(self, state):
        x = super().forward(state.x) * state.positive
        return State(x, x > -1, state.aux + x.pow(2).mean())


class WithAuxiliaryLoss(Stack):
    def __init__(self):
        super().__init__(Carrying)

    def loss(self, batch):
        x = self.embed(batch[0])
        state = State(x, torch.ones_like(x, dtype=torch.bool), x.new_zeros(()))
        for block in self.blocks:
            state = block(state)
        self.log("aux", state.aux)
        return F.cross_entropy(self.head(state.x), batch[1]) + 0.1 * state.aux


class Pair(Block):
    def forward(self, x, residual=None):
        return super().forward(x), x.relu_() if residual is None else residual + x


class TwoArguments(Stack):
    def __init__(self):
        super().__init__(lambda: Pair())

    def forward(self, tokens):
        x = self.embed(tokens)
        residual = x * 0
        for block in self.blocks:
            x, residual = block(x, residual=residual)
        return self.head(x + residual)


class SharedAndUnused(Stack):
    def pipeline_layers(self):
        first, second, unused, third = self.blocks
        return [self.embed, first, second, [first, unused], third, self.head]

    def forward(self, tokens):
        first, second, _, third = self.blocks
        return self.head(third(third(first(second(first(self.embed(tokens)))))))


class FrozenStart(Stack):
    def __init__(self):
        super().__init__()
        nn.ModuleList([self.embed, *self.blocks[:2]]).requires_grad_(False)


class Encoder(Stack):
    def __init__(self):
        super().__init__(nn.Identity)
        self.narrow = nn.Linear(WIDTH, 8)
        self.blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2)
        self.head = nn.Linear(8, WORDS)

    def pipeline_layers(self):
        return [self.embed, self.narrow, *self.blocks.layers, self.head]

    def forward(self, tokens):
        x = self.narrow(self.embed(torch.stack([tokens, tokens // 2], 1)))
        padding = torch.stack([tokens < 0, tokens % 2 == 0], 1)
        return self.head(self.blocks(x, src_key_padding_mask=padding)[:, 0])


class OneSequential(Stack):
    def __init__(self):
        super(Net, self).__init__()
        torch.manual_seed(0)
        image = [nn.Unflatten(1, (1, WIDTH)), nn.Conv1d(1, 3, 5), nn.ReLU(inplace=True), nn.Flatten()]
        self.net = nn.Sequential(nn.Embedding(WORDS, WIDTH), *image, nn.Linear(3 * (WIDTH - 4), WORDS))

    pipeline_layers = property()

    def forward(self, tokens):
        return self.net(tokens)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "make", [Residual, WithAuxiliaryLoss, TwoArguments, SharedAndUnused, FrozenStart, Encoder, OneSequential]
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_wiring(make):
    assert_trains_as_one_device(piped(partition=[3], micro_batches=3), make, max_epochs=1, validate=True)


class Noisy(Stack):
    """Draws before, between, inside and after its layers."""

    def __init__(self, own_checkpoints=False):
        super().__init__(lambda: Block(dropout=0.3))
        self.own_checkpoints = own_checkpoints

    def loss(self, batch):
        shift = torch.randint(3, batch[0].shape, device=self.device)
        x = self.embed((batch[0] + shift) % WORDS)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.own_checkpoints else block(x)
        return F.cross_entropy(self.head(x) + torch.rand(WORDS, device=self.device), (batch[1] + shift) % WORDS)


@pytest.mark.ranks(2)
def test_random_draws_depend_neither_on_the_cut_nor_on_recomputation():
    expected = fit_as(piped(partition=[1]), Noisy())
    assert_close(fit_as(piped(partition=[5]), Noisy()), expected)
    assert_close(fit_as(piped(partition=[3]), Noisy(), {"activation_checkpointing": True}), expected)


@pytest.mark.ranks(2)
def test_the_users_own_checkpoints_may_start_and_end_a_stage():
    class Checkpointed(Stack):
        def forward(self, tokens):
            x = self.embed(tokens)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return self.head(x)

    assert_trains_as_one_device(piped(partition=[3]), Checkpointed, max_epochs=1)


@pytest.mark.ranks(2)
def test_all_stages_see_the_first_stages_batch():
    def augment(rows):
        tokens, labels = torch.utils.data.default_collate(rows)
        return [tokens, labels] if dist.get_rank() == 0 else [tokens.flip(0), labels * 0]

    def spoil(trainer, module, batch, index):
        assert batch[1].any()
        batch[1].mul_(dist.get_rank() == 0)

    expected = fit_as(ALONE, Chain())
    assert_close(fit_as(piped(), Chain(), collate_fn=augment, callbacks=[hooks(on_train_batch_start=spoil)]), expected)


@pytest.mark.ranks(4)
def test_lightnings_sampler_runs_over_the_replicas():
    seen = []
    record = hooks(on_train_batch_start=lambda _, __, batch, ___: seen.extend(batch[0].tolist()))
    rows = [(token, token) for token in range(24)]
    trainer_of(piped(), max_epochs=1, callbacks=[record]).fit(Chain(), torch.utils.data.DataLoader(rows, 4))
    dist.all_gather_object(each := [None] * 4, seen)
    assert each[:2] == each[2:]
    assert sorted(each[0] + each[1]) == list(range(24))


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.hidden)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group([module.hidden, module.frozen], optimizer)


@pytest.mark.ranks(2)
def test_unfreezing_and_a_second_fit_with_other_cuts():
    actual, expected = assert_trains_as_one_device(piped(partition=[2]), callbacks=lambda: [Thaw()])
    assert_close(fit_as(piped(partition=[4]), actual), fit_as(ALONE, expected))
    assert_close(fit_as(3, actual), fit_as(ALONE, expected))


class WithBatchNorm(Stack):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(Block(), nn.BatchNorm1d(WIDTH)))


@pytest.mark.ranks(2)
def test_batch_norm_works_on_whole_batches():
    settings = {"activation_checkpointing": True}
    assert_trains_as_one_device(piped(micro_batches=1, partition="uniform"), WithBatchNorm, settings, max_epochs=1)


@pytest.mark.ranks(2)
def test_start_up_prints_the_stages():
    with lightning_log() as lines:
        trainer_of(piped(micro_batches=3, partition=[2]), max_steps=1).fit(Chain(), loader_of(piped(), dataset(12)))
    expected = [
        "dszero: pipeline of 2 stages, 1 data-parallel rank, 3 micro-batches, expected bubble 25%",
        f"dszero:   stage 0: layers 0-1 (embed to norm), {WORDS * WIDTH + (WIDTH + 3) * 53:,} parameters",
        f"dszero:   stage 1: layers 2-4 (frozen to temperature), {54 * (53 + WIDTH) + WORDS * WIDTH + 1:,} parameters",
    ]
    assert dist.get_rank() or "\n".join(expected) in lines
