"""What the whole batch's pass cannot see, or could misread from a coincidence of sizes."""

import dataclasses
import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import dszero
from dszero.frontends.trainer.micro_batches import tracing
from tests.support.pipelines import Block, Stack, fit_as, loader_of, needs_a_device_a_rank, piped, trainer_of
from tests.support.training import ALONE, WIDTH, WORDS, assert_close, dataset

pytestmark = needs_a_device_a_rank


def layout_of(micro_batches=4):
    """Batches have 12 rows, so by default a micro-batch has 3."""
    return piped(micro_batches=micro_batches, partition=[3])


def sized(large):
    return mock.patch.object(tracing, "MOST_KEPT", 200) if large else nullcontext()


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5, check_device=False)


def trains_alike(make, micro_batches=4, large=False):
    expected = fit_as(ALONE, make(), data=dataset(24), max_epochs=1)
    with sized(large):
        actual = fit_as(layout_of(micro_batches), make(), data=dataset(24), max_epochs=1)
        assert_close(actual, expected)
        close(dict(actual.trainer.callback_metrics), dict(expected.trainer.callback_metrics))


def evaluates_alike(make, how="validate", large=False, **loader):
    def run(layout):
        options = {"verbose": False} if how == "validate" else {}
        return getattr(trainer_of(layout), how)(make(), loader_of(layout, dataset(24), **loader), **options)

    expected = run(ALONE)
    with sized(large):
        close(run(layout_of()), expected)


def with_loss(criterion):
    class WithLoss(Stack):
        def loss(self, batch):
            loss = criterion(self(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

    return WithLoss


def features_of(model, tokens):
    x = model.embed(tokens)
    for block in model.blocks:
        x = block(x)
    return x


class FusedPenalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 2 * x / x.numel()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("large", [True, False], ids=["large", "small"])
def test_a_loss_term_from_an_autograd_function(large):
    trains_alike(with_loss(lambda x, y: F.cross_entropy(x, y) + FusedPenalty.apply(x)), large=large)


@pytest.mark.ranks(2)
def test_a_drawn_weight_of_two_terms_as_in_mixup():
    class Model(Stack):
        """The draw only says which view comes first, so one device's result does not depend on it."""

        def loss(self, batch):
            tokens, labels = batch
            views = [(tokens, labels, 0.9), (tokens // 2, labels // 2, 0.1)]
            (a, a_labels, lam), (b, b_labels, _) = views if random.random() < 0.5 else views[::-1]
            logits = self(torch.stack([a, b], 1))
            return lam * F.cross_entropy(logits[:, 0], a_labels) + (1 - lam) * F.cross_entropy(logits[:, 1], b_labels)

    trains_alike(Model, micro_batches=12)


ACROSS_ROWS = {
    "rolled negatives": lambda x, y: F.softplus(x[:, 0].roll(1, 0) - x[:, 1]).mean(),
    "softmax": lambda x, y: x.softmax(dim=0).square().mean(),
    "cox": lambda x, y: (x[:, 0].logcumsumexp(0) - x[:, 0]).mean(),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("large", [True, False], ids=["large", "small"])
@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_a_loss_that_compares_rows_and_keeps_their_number_is_refused(name, large):
    with pytest.raises(dszero.PipelineError, match="pipeline_weight"):
        trains_alike(with_loss(ACROSS_ROWS[name]), large=large)


@pytest.mark.ranks(2)
def test_an_input_scaled_by_the_batchs_statistics():
    class Model(Stack):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0] - batch[0].min()), batch[1])

    with pytest.raises(dszero.PipelineError, match="input of embed depends on rows of other micro-batches"):
        trains_alike(Model)


@pytest.mark.ranks(2)
def test_two_views_in_one_call_as_in_dpo():
    class Model(Stack):
        def loss(self, batch):
            chosen, rejected = self(torch.cat([batch[0], batch[1]]))[:, 0].chunk(2)
            self.log("loss", loss := -F.logsigmoid(chosen - rejected).mean())
            return loss

    trains_alike(Model)


class Recurrent(Stack):
    """The state is (layers, rows, width), and there are as many layers as a micro-batch has rows."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(WIDTH, WIDTH, 3, batch_first=True)

    def pipeline_layers(self):
        return [self.embed, *self.blocks, self.rnn, self.head]

    def forward(self, tokens):
        _, state = self.rnn(features_of(self, torch.stack([tokens, tokens // 2], 1)))
        return self.head(state[-1])


@pytest.mark.ranks(2)
def test_a_recurrent_state_predicts():
    evaluates_alike(Recurrent, "predict")


class LastState(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return None, self.rnn(x)[1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_recurrent_state_trains(is_wrapped):
    def make():
        model = Recurrent()
        model.rnn = LastState(model.rnn) if is_wrapped else model.rnn
        return model

    trains_alike(make)


@pytest.mark.ranks(2)
def test_noise_in_a_batch_that_has_captions_first():
    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.ModuleList(nn.Identity() for _ in range(4)), nn.Identity()

        def validation_step(self, batch, batch_idx):
            self.embed(batch["tokens"])
            x = noise = torch.randn_like(batch["image"])
            for block in self.blocks:
                x = block(x * 1)
            self.log("error", F.mse_loss(self.head(x * 1), noise), batch_size=len(noise))

    def collate(rows):
        tokens = default_collate(rows)[0]
        return {"caption": ["a cat"] * len(rows), "tokens": tokens, "image": torch.zeros(len(rows), 5)}

    evaluates_alike(Model, collate_fn=collate)


@pytest.mark.ranks(2)
def test_logging_what_a_layer_keeps_in_an_attribute():
    class Keeping(Block):
        def forward(self, x):
            self.attention = x.softmax(-1).detach()
            return super().forward(x)

    class Model(Stack):
        def validation_step(self, batch, batch_idx):
            self(batch[0])
            self.log("peak", self.blocks[-1].attention.amax(-1).mean())

    evaluates_alike(lambda: Model(Keeping))


@pytest.mark.ranks(2)
def test_a_head_that_decodes_to_a_list_as_a_crf_does():
    class Decoding(nn.Linear):
        def forward(self, x):
            return super().forward(x).argmax(-1).tolist()

    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.head = Decoding(WIDTH, WORDS)

    evaluates_alike(Model, "predict")


@pytest.mark.ranks(2)
def test_row_numbers_made_in_python():
    trains_alike(with_loss(lambda x, y: -x.log_softmax(-1)[torch.tensor(range(len(y)), device=y.device), y].mean()))


@pytest.mark.ranks(2)
def test_counting_samples_before_the_model():
    class Model(Stack):
        seen = 0

        def training_step(self, batch, batch_idx):
            self.seen += len(batch[0])
            self.log("so_far", float(self.seen))
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.log("seen", float(self.seen))

    trains_alike(Model)


@pytest.mark.ranks(2)
def test_a_table_of_positions_that_reads_its_length_from_the_input():
    class Positions(nn.Embedding):
        def forward(self, tokens):
            return self.weight[: tokens.shape[1]]

    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.positions = Positions(6, WIDTH)

        def pipeline_layers(self):
            return [[self.embed, self.positions], *self.blocks, self.head]

        def forward(self, tokens):
            tokens = torch.stack([tokens // n for n in range(1, 7)], 1)
            x = self.embed(tokens) + self.positions(tokens)
            for block in self.blocks:
                x = block(x)
            return self.head(x).mean(1)

    trains_alike(Model)


def without_positives(x, y):
    box = x[y < 0].square().sum()  # This batch happens to have no positive row.
    return F.cross_entropy(x, y, reduction="sum") / len(y) + box / len(y)


def two_masked_means(x, y):
    mask = ~torch.isin(y, dataset(24).tensors[1][:3].to(y.device))  # The first micro-batch has no counted row.
    first, second = F.cross_entropy(x, y, reduction="none"), x.square().mean(1)
    return (first * mask).sum() / mask.sum() + 0.1 * ((second * mask).sum() / mask.sum())


LOSSES = {
    "an empty selection": without_positives,
    "two masked means": two_masked_means,
    "a mean over heads first": lambda x, y: (torch.stack([x[:, 0], x[:, 1]]).mean(0) - y % 3).square().mean(),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", LOSSES)
def test_a_mean_that_is_written_in_another_way(name):
    trains_alike(with_loss(LOSSES[name]))


@pytest.mark.ranks(2)
@pytest.mark.real_device
def test_a_likelihood_of_a_large_result():
    def criterion(x, y):
        return -torch.distributions.Normal(x, 1.0, validate_args=True).log_prob(torch.zeros_like(x)).mean()

    trains_alike(with_loss(criterion), large=True)


@dataclasses.dataclass
class Encoded:
    hidden: torch.Tensor


@pytest.mark.ranks(2)
def test_a_layer_that_returns_a_dataclass():
    class Wrapping(Block):
        def forward(self, x):
            return Encoded(super().forward(x))

    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.blocks[-1] = Wrapping()

        def forward(self, tokens):
            return self.head(features_of(self, tokens).hidden)

    trains_alike(Model)


@pytest.mark.ranks(2)
def test_large_logits_that_are_masked_in_place_and_returned():
    class Model(Stack):
        def predict_step(self, batch, batch_idx):
            logits = self(batch[0])
            logits[:, 0] = -100.0
            return logits

    evaluates_alike(Model, "predict", large=True)
