"""Logs, metrics and outputs are the whole batch's, on every rank."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import dszero
from dszero.callbacks import GradientMonitor, MemoryMonitor, OverflowMonitor, PipelineMonitor, ShardedEMA
from tests.support.pipelines import (
    Chain,
    Stack,
    assert_trains_as_one_device,
    fit_as,
    loader_of,
    needs_a_device_a_rank,
    piped,
    trainer_of,
)
from tests.support.training import ALONE, DDP, Recorder, assert_close, hooks

pytestmark = needs_a_device_a_rank


class Reporting(Stack):
    def predict_step(self, batch, batch_idx):
        labels = batch[1] % 2
        before = {"counted": labels.sum(), "largest": batch[0].max(), "count": (labels > 0).sum().item()}
        logits = self(batch[0])[:, :2]
        loss, right = F.cross_entropy(logits, labels), logits.argmax(-1) == labels
        return {
            **before,
            "right": right.sum().item(),
            "rows": len(labels),
            "total": loss * len(labels),
            "total as a number": loss.item() * len(labels),
            "percent": right.float().sum(0, keepdim=True).mul_(100 / len(labels)),
            "accuracy": torchmetrics.functional.accuracy(logits, labels, "multiclass", num_classes=2) * 100,
            "extreme": logits.abs().amax(),
            "classes": torch.bincount(labels, minlength=2),
            "squeezed": [logits[:, :1].squeeze().sigmoid(), logits.squeeze()],
            "per row": logits.sum(1),
        }


@pytest.mark.ranks(2)
@pytest.mark.parametrize("micro_batches", [3, 8, 12])
def test_a_steps_outputs_are_the_whole_batchs(micro_batches):
    layouts = (piped(micro_batches=micro_batches), ALONE)
    outputs = (trainer_of(layout).predict(Reporting(), loader_of(layout)) for layout in layouts)
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=1e-6)


class Logging(Stack):
    def __init__(self):
        super().__init__()
        self.f1, self.count = (
            torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
            torchmetrics.SumMetric(),
        )
        self.ranking = torchmetrics.MetricCollection(
            [torchmetrics.AUROC("binary"), torchmetrics.AveragePrecision("binary")]
        )

        self.square = torchmetrics.MeanSquaredError()

    def forward(self, tokens):
        x = self.embed(tokens)
        self.log("early", x.square().mean(), on_epoch=True, sync_dist=True)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def training_step(self, batch, batch_idx):
        logits, labels = self(batch[0]), batch[1]
        loss, extra = F.cross_entropy(logits, labels), logits.square().mean()
        self.log("f1_returned", self.f1(logits[:, :3], labels % 3), sync_dist=True)
        self.log("f1", self.f1, on_step=True, on_epoch=True)
        self.log_dict({"loss": loss, "extra": extra, "largest": logits.max()}, on_epoch=True, sync_dist=True)
        self.log("rows", len(labels), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        self.ranking.update(logits[:, 0].detach().sigmoid(), labels % 2)
        self.count.update(len(labels))
        self.log("square", self.square(logits[:, 0], logits[:, 1]), sync_dist=True)
        return {
            "loss": loss + 0.1 * extra,
            "logits": logits.detach(),
            "right": (logits.argmax(-1) == labels).sum(),
            "at": batch_idx,
        }

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.last_outputs = outputs

    def on_train_epoch_end(self):
        self.log_dict({**self.ranking.compute(), "count": self.count.compute()})
        self.log("gathered", self.all_gather(self.last_outputs["right"]).sum() + 0.0)
        self.ranking.reset()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


def fit_and_log(layout, folder):
    stop, save = EarlyStopping("val_loss", mode="max", patience=2), ModelCheckpoint(folder, monitor="val_loss")
    model = fit_as(layout, Logging(), validate=True, callbacks=[stop, save], max_epochs=9)
    assert model.current_epoch == 3
    return model.state_dict(), model.trainer.callback_metrics, save.best_model_score, model.last_outputs


@pytest.mark.parametrize(("ranks", "oracle"), [(2, (1, ALONE)), (4, (2, DDP))])
def test_logs_metrics_and_the_callbacks_that_read_them(on_ranks, tmp_path, ranks, oracle):
    expected = on_ranks(oracle[0], fit_and_log, oracle[1], tmp_path / "oracle")
    for rank, actual in enumerate(on_ranks(ranks, fit_and_log, piped(micro_batches=4), tmp_path / "piped")):
        torch.testing.assert_close(actual, expected[rank % len(expected)], atol=1e-5, rtol=1e-6)


@pytest.mark.ranks(2)
def test_validate_test_and_predict_under_inference_mode():
    results = []
    for layout in (ALONE, piped()):
        trainer, model = trainer_of(layout), Chain()
        with torch.inference_mode():
            runs = trainer.validate, trainer.test
            results.append([run(model, loader_of(layout), verbose=False) for run in runs])
        results[-1].append(trainer.predict(model, loader_of(layout)))
    assert_close(*results)


@pytest.mark.ranks(4)
def test_replicas_may_predict_unequally_many_batches():
    rows = [(token, token) for token in range(9)]
    outputs = trainer_of(piped()).predict(model := Chain(), torch.utils.data.DataLoader(rows, 2))
    assert_close(torch.cat(outputs), model(torch.arange(dist.get_rank() % 2, 9, 2)))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [0, 1])
def test_tensors_and_callbacks_cover_the_whole_model(stage):
    def run(layout):
        seen, logger, ema = [], Recorder(), ShardedEMA(0.5)

        def look(trainer, module, optimizer):
            seen.append([dszero.tensors.norm(module, what, order) for what in ("grad", "weight") for order in (1, 2)])
            for param in (module.embed.weight, module.back.bias):
                whole, own = dszero.tensors.read(param, "grad"), dszero.tensors.local_slice(param)
                assert torch.equal(whole.flatten()[own], dszero.tensors.read(param, "grad", local=True))
                dszero.tensors.write(param, "weight", dszero.tensors.read(param, local=True) * 0.9, local=True)
                seen.append(whole)
            dszero.tensors.update_grads(module.hidden, lambda grad: grad * 3, local=True)
            with dszero.gathered(module), torch.no_grad():
                module.back.weight /= module.hidden.weight.norm() / 4

        callbacks = [hooks(on_before_optimizer_step=look), GradientMonitor(1), OverflowMonitor(), ema]
        model = fit_as(layout, Chain(), callbacks=callbacks, logger=logger, validate=True, max_epochs=1)
        moments = dszero.tensors.read(model.embed.weight, "exp_avg", optimizer=model.trainer.optimizers[0])
        logger.values.pop("grad_clipped", None)
        with ema.swapped_in(model):
            average = {name: value.clone() for name, value in model.state_dict().items()}
        return model.state_dict(), seen, moments, average, logger.values

    actual, expected = run(piped(stage=stage)), run(ALONE)
    assert dist.get_rank() or len(actual[-1]["grad_norm/back"]) == 3
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.ranks(2)
def test_a_hook_that_reads_gradients_sees_the_whole_models():
    class Normalising(Chain):
        def on_before_optimizer_step(self, optimizer):
            self.log("norm", torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1))

    assert_trains_as_one_device(piped(), Normalising, max_epochs=1)


@pytest.mark.ranks(2)
def test_each_stages_time_and_memory_are_logged():
    callbacks = [PipelineMonitor(1), MemoryMonitor(1)]
    metrics = fit_as(piped(partition=[1]), Stack(), callbacks=callbacks, max_steps=2).trainer.callback_metrics
    first, second = ([metrics[f"pipeline/stage_{stage}/{name}"] for name in ("compute", "wait")] for stage in (0, 1))
    assert min(*first, *second) > 0
    assert sum(first) == pytest.approx(sum(second))
    assert metrics["memory/weights"] == sum(p.nbytes for name, p in Stack().named_parameters() if "embed" not in name)
