"""A model that is built in `configure_model` is never whole on a rank."""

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
    assert_trains_as_one_device,
    fit_as,
    loader_of,
    needs_a_device_a_rank,
    piped,
    trainer_of,
)
from tests.support.training import ALONE, WORDS, Net, assert_close, hooks

pytestmark = needs_a_device_a_rank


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
        row += 0.01 * self.net[5].weight.detach().tolist()[0][0]
        self.net.double().float()

    def forward(self, tokens):
        return F.normalize(self.net(tokens)) * 30

    def configure_optimizers(self):
        return torch.optim.SGD(self.groups(), lr=1e-3)


@pytest.mark.ranks(2)
def test_it_trains_as_rank_0s_model_does():
    expected = fit_as(ALONE, Late(), max_epochs=1)
    assert_close(fit_as(piped(), Late(seed=dist.get_rank()), max_epochs=1, enable_model_summary=True), expected)


@pytest.mark.ranks(4)
def test_a_rank_holds_little_more_than_its_stage_at_any_time():
    class Even(Late):
        def configure_model(self):
            self.net = nn.Sequential(*(nn.Linear(257, 257) for _ in range(40)))
            self.apply(lambda layer: isinstance(layer, nn.Linear) and nn.init.normal_(layer.weight, std=0.05))

        def predict_step(self, batch):
            return self.net(torch.ones(len(batch[0]), 257, device=self.device))

    live, peaks = LiveBytes(), []
    end = hooks(on_predict_end=lambda *_: peaks.append(live.peak))
    with live:
        trainer_of(piped(4), callbacks=[end]).predict(Even(), loader_of(piped(4)), return_predictions=False)
    layer = 4 * 258 * 257
    assert 10 * layer <= peaks[0] <= 14 * layer


@pytest.mark.ranks(2)
def test_from_pretrained(tmp_path):
    from transformers import AutoModelForCausalLM

    class Pretrained(Decoder):
        def configure_model(self):
            self.model = self.model or AutoModelForCausalLM.from_pretrained(tmp_path).train()

    if dist.get_rank() == 0:
        tiny("llama", hidden_size=192).save_pretrained(tmp_path)
    dist.barrier()
    assert_trains_as_one_device(piped(), lambda: Pretrained(None), data=texts(), collate_fn=collate, max_epochs=1)


@pytest.mark.ranks(2)
def test_ranks_that_build_differently_are_told_so():
    class Uneven(Late):
        def configure_model(self):
            super().configure_model()
            if dist.get_rank() == 0:
                self.net[3].weight.data.zero_()

    with pytest.raises(dszero.ConfigError, match="does different things on different ranks"):
        fit_as(piped(), Uneven())
