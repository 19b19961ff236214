"""Activation checkpointing changes what is kept, and nothing else."""

import pytest
import torch
from torch import nn

import dszero
from dszero.recipes import GPT
from dszero.utils.modules import repeated_blocks
from tests.support.decoders import Decoder, collate, texts, tiny
from tests.support.pipelines import Block, Stack, fit_as
from tests.support.training import DDP, WIDTH, assert_close, assert_trains_as, every_stage, fit


class Counting(Block):
    passes = 0

    def __init__(self):
        super().__init__(dropout=0.3)
        self.norm = nn.BatchNorm1d(WIDTH)
        nn.utils.parametrizations.spectral_norm(self.up)

    def forward(self, x):
        self.passes += 1
        return super().forward(self.norm(x))


@pytest.mark.ranks
@every_stage
def test_blocks_run_twice_and_train_as_under_ddp_with_dropout_and_buffers_that_change(stage):
    setting = True if stage % 2 else [Counting]
    actual, expected = assert_trains_as(DDP, stage, lambda: Stack(Counting), {"activation_checkpointing": setting})
    assert [block.passes for block in actual.blocks] == [2 * block.passes for block in expected.blocks]
    assert not any("forward" in vars(block) for block in actual.blocks)


@pytest.mark.ranks
def test_a_hugging_face_decoder_with_its_cache_on():
    def run(stage, settings=None):
        model = Decoder(tiny("gpt2", resid_pdrop=0.2, attn_pdrop=0.2, hidden_size=192))
        return fit_as(stage, model, settings, texts(), collate, max_epochs=1)

    assert_close(run(3, {"activation_checkpointing": "GPT2Block"}), run(DDP))


@pytest.mark.ranks
@pytest.mark.parametrize("context_trains", [False, True])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cache_with_content_still_counts(context_trains):
    class Continuing(Decoder):
        def training_step(self, batch):
            tokens = batch["input_ids"]
            with torch.set_grad_enabled(context_trains):
                past = self.model(tokens, use_cache=True).past_key_values
            return self.model(tokens, past_key_values=past, labels=tokens).loss

    def run(stage, settings=None):
        return fit_as(stage, Continuing(tiny("llama")), settings, texts(), collate, max_epochs=1)

    assert_close(run(2, {"activation_checkpointing": True}), run(DDP))


@pytest.mark.ranks
def test_a_setting_that_finds_no_blocks_is_refused():
    with pytest.raises(dszero.ConfigError, match=r"no Blok\. Did you mean Block"):
        fit(2, Stack(), {"activation_checkpointing": ["Blok"]})
    with pytest.raises(dszero.ConfigError, match="Net has no list of blocks"):
        fit(2, settings={"activation_checkpointing": True})


def test_the_repeated_blocks_are_the_outermost():
    model = GPT(layers=3)
    assert repeated_blocks(model) == list(model.blocks)
    bare = torch.nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1), nn.ReLU())
    assert repeated_blocks(bare) == [bare[0], bare[2]]
