"""However a step uses torchmetrics, it gets the whole batch's values."""

import pytest
import torch.nn.functional as F
import torchmetrics

import dszero
from tests.pipeline.test_whole_batch import evaluates_alike, trains_alike
from tests.support.pipelines import Stack, needs_a_device_a_rank

pytestmark = needs_a_device_a_rank


@pytest.mark.ranks(2)
def test_a_differentiable_metric_in_the_loss():
    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.error = torchmetrics.MeanSquaredError()  # As `1 - self.ssim(x, y)` is used.

        def loss(self, batch):
            logits = self(batch[0])
            return F.cross_entropy(logits, batch[1]) + self.error(logits[:, 0], (batch[1] % 3).float())

    trains_alike(Model)


@pytest.mark.ranks(2)
def test_a_metric_in_the_loss_that_is_no_mean_is_refused():
    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.error = torchmetrics.MeanSquaredError(squared=False)

        def loss(self, batch):
            return self.error(self(batch[0])[:, 0], (batch[1] % 3).float() ** 3)

    with pytest.raises(dszero.PipelineError, match="a metric that is no mean over the rows"):
        trains_alike(Model)


@pytest.mark.ranks(2)
def test_a_metrics_running_value_in_the_step():
    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.perplexity = torchmetrics.text.Perplexity(sync_on_compute=False)

        def validation_step(self, batch, batch_idx):
            self.perplexity(self(batch[0])[:, None, :5], batch[1][:, None] % 5)
            self.log("so_far", self.perplexity.compute())

    evaluates_alike(Model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("resets_first", [True, False])
def test_a_metric_that_each_step_resets(resets_first):
    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.error = torchmetrics.MeanSquaredError(squared=False, sync_on_compute=False)

        def validation_step(self, batch, batch_idx):
            if resets_first:
                self.error.reset()
            self.error.update(self(batch[0])[:, 0], (batch[1] % 3).float())
            self.log("error", self.error.compute())
            if not resets_first:
                self.error.reset()

    evaluates_alike(Model)


@pytest.mark.ranks(2)
def test_one_metric_called_for_two_heads():
    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.error = torchmetrics.MeanAbsoluteError()

        def validation_step(self, batch, batch_idx):
            logits, target = self(batch[0]), (batch[1] % 3).float()
            self.log("first", self.error(logits[:, 0], target))
            self.log("second", self.error(logits[:, 1], target + 5))

    evaluates_alike(Model)


@pytest.mark.ranks(2)
def test_a_running_mean_of_the_loss():
    class Model(Stack):
        def __init__(self):
            super().__init__()
            self.smooth = torchmetrics.aggregation.RunningMean(window=2)

        def training_step(self, batch, batch_idx):
            self.smooth.update((loss := self.loss(batch)).detach())
            return loss

        def on_train_epoch_end(self):
            self.log("smooth", self.smooth.compute())

    trains_alike(Model)
