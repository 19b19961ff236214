"""A model that is built in `configure_model` is never whole on a rank."""

import copy

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dszero
from tests.support.decoders import Decoder, collate, texts, tiny
from tests.support.memory import LiveBytes
from tests.support.pipelines import (
    fit_as,
    loader_of,
    needs_a_device_a_rank,
    piped,
    trainer_of,
)
from tests.support.training import ALONE, DDP, WORDS, Net, assert_close, hooks

PIPED = pytest.param(piped(), marks=needs_a_device_a_rank)


class Late(Net):
    """Its initialisation goes back to earlier layers, through aliases too."""

    def __init__(self, seed=0):
        L.LightningModule.__init__(self)
        self.net, self.seed, self.example_input_array = None, seed, torch.zeros(1, dtype=torch.long)

    def configure_model(self):
        if self.net is not None:
            return
        torch.manual_seed(self.seed)
        self.net = nn.Sequential(nn.Embedding(WORDS, 129), *(nn.Linear(129, 129) for _ in range(60)))
        row = self.net[1].weight.data[0]
        self.net.append(nn.Linear(129, WORDS))
        for layer in self.net[1:-1]:
            nn.init.orthogonal_(layer.weight)
        row += 0.0 if row.is_meta else 0.01 * self.net[5].weight.detach().tolist()[0][0]
        self.net[3].weight.data.copy_(self.net[2].weight.T)
        self.net.double().float()

    def forward(self, tokens):
        return F.normalize(self.net(tokens)) * 30

    def configure_optimizers(self):
        assert [len(group["params"]) for group in self.groups()] == [62, 61], "the shapes are the true ones"
        return torch.optim.SGD(self.groups(), lr=1e-3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", [3, PIPED])
def test_it_trains_as_rank_0s_model_does(layout):
    expected = fit_as(ALONE, Late(), max_epochs=1)
    assert_close(fit_as(layout, Late(seed=dist.get_rank()), max_epochs=1, enable_model_summary=True), expected)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", [3, pytest.param(piped(4), marks=needs_a_device_a_rank)])
def test_a_rank_holds_little_more_than_its_share_at_any_time(layout):
    class Even(Late):
        def configure_model(self):
            self.net = nn.Sequential(*(nn.Linear(257, 257) for _ in range(20)))
            self.net.extend([copy.deepcopy(self.net[0]) for _ in range(20)])
            self.apply(lambda layer: isinstance(layer, nn.Linear) and nn.init.normal_(layer.weight, std=0.05))

        def predict_step(self, batch):
            return self.net(torch.ones(len(batch[0]), 257, device=self.device))

    live, peaks = LiveBytes(patience=0.03), []
    end = hooks(on_predict_start=lambda *_: peaks.append(live.peak))
    with live:
        trainer_of(layout, callbacks=[end]).predict(Even(), loader_of(layout), return_predictions=False)
    layer = 4 * 258 * 257
    assert 10 * layer <= peaks[0] <= 14 * layer, peaks[0] / layer


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", [3, PIPED])
@pytest.mark.real_device
def test_from_pretrained(layout, tmp_path):
    from transformers import AutoModelForCausalLM

    class Pretrained(Decoder):
        def configure_model(self):
            self.model = self.model or AutoModelForCausalLM.from_pretrained(tmp_path).train()

    if dist.get_rank() == 0:
        tiny("llama", hidden_size=192).save_pretrained(tmp_path)
    dist.barrier()
    flags = {"data": texts(), "collate_fn": collate, "max_epochs": 1}
    assert_close(
        fit_as(layout, Pretrained(None), **flags), fit_as(DDP if layout == 3 else ALONE, Pretrained(None), **flags)
    )


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_resuming_and_a_second_fit(tmp_path):
    first = fit_as(3, Late(), {"checkpoint": {"format": "sharded"}}, max_epochs=1)
    first.trainer.save_checkpoint(tmp_path / "first", weights_only=False)
    expected = fit_as(ALONE, Late())
    assert_close(fit_as(3, Late(seed=1), ckpt_path=tmp_path / "first"), expected)
    assert_close(fit_as(3, first, max_epochs=1), expected)


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_generate_in_validation_when_ranks_finish_at_different_lengths():
    class Generating(Decoder):
        def validation_step(self, batch):
            length = 2 + 5 * dist.get_rank()
            prompt = batch.input_ids[:1, :1]
            self.samples.append(self.model.generate(prompt, min_new_tokens=length, max_new_tokens=length).tolist())

    def samples(layout, settings=None):
        model = Generating(tiny("llama"))
        model.samples = []
        return fit_as(layout, model, settings, texts(24), collate, validate=True).samples

    limit = {"deepspeed": {"zero_optimization": {"stage3_param_persistence_threshold": 0}}}
    assert samples(3, limit) == samples(DDP)


@pytest.mark.ranks(2)
def test_ranks_that_build_differently_are_told_so():
    class Uneven(Late):
        def configure_model(self):
            super().configure_model()
            if dist.get_rank() == 0:
                self.net[3].weight.data.zero_()

    with pytest.raises(dszero.ConfigError, match="does different things on different ranks"):
        fit_as(3, Uneven())


@pytest.mark.ranks(2)
def test_saving_in_mid_construction_is_refused(tmp_path):
    class Saving(Late):
        def configure_model(self):
            super().configure_model()
            torch.save(self.net.state_dict(), tmp_path / str(dist.get_rank()))

    with pytest.raises(dszero.ConfigError, match="Save it in a later hook"):
        fit_as(3, Saving())
