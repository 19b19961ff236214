"""Language models, on Fabric. Its own pre-training loop initialises and ties weights after `init_module`."""

import copy
from unittest import mock

import lightning as L
import pytest
import torch
from litgpt import GPT, Config, pretrain
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule
from litgpt.generate.base import generate
from torch.utils.data import DataLoader

import dszero
from tests.projects.harness import (
    ALL_PARTITIONED,
    PARTITIONING,
    assert_has_moved,
    assert_runs_as_under_ddp,
    each_strategy,
)

pytestmark = [pytest.mark.ranks(2)]
L.fabric.strategies.STRATEGY_REGISTRY.register(ALL_PARTITIONED, dszero.fabric.DSZeroStrategy, **PARTITIONING)
SIZES = {"block_size": 16, "padded_vocab_size": 2048, "n_layer": 2, "n_head": 4, "n_query_groups": 2, "n_embd": 64}
CONFIG = Config.from_name("tiny-llama-1.1b", **SIZES, intermediate_size=96)


class Tokens(DataModule):
    def train_dataloader(self):
        return DataLoader(torch.randint(2048, (32, 17), generator=torch.Generator().manual_seed(0)), 2)

    val_dataloader = train_dataloader


def pretrained(fabric, folder, steps, resume):
    training = TrainArgs(
        global_batch_size=8,
        micro_batch_size=2,
        max_tokens=steps * 8 * 16,
        max_norm=0.5,
        lr_warmup_steps=1,
        tie_embeddings=True,
        save_interval=2,
    )
    optimizer = {"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.01, "eps": 1e-2}}
    evaluation = EvalArgs(interval=2, max_iters=2)
    with mock.patch.object(pretrain, "save_hyperparameters"):  # That would parse pytest's command line.
        pretrain.main(fabric, 2, 0, None, resume, CONFIG, Tokens(), folder, None, None, training, evaluation, optimizer)
    fabric.barrier()
    return torch.load(folder / "final/lit_model.pth", weights_only=False)


def generated(fabric, folder):
    with fabric.init_module(empty_init=True):
        model = GPT(CONFIG)
    model = fabric.setup(model).eval()
    fabric.load(folder / "final/lit_model.pth", {"model": model}, weights_only=False)
    model.set_kv_cache(batch_size=1)
    return generate(model, torch.arange(4), 12, temperature=0.0)


def lifecycle(strategy, folder):
    def launched(function, *arguments):
        fabric = L.Fabric(strategy=strategy, devices=2, accelerator="cpu")
        fabric.launch()
        with mock.patch.dict("os.environ", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):  # It saves its loader.
            result = copy.deepcopy(function(fabric, folder, *arguments))
        fabric.strategy.teardown()
        return result

    saved = launched(pretrained, 2, False)
    resumed = launched(pretrained, 4, True)
    assert_has_moved(resumed["model"].items(), saved["model"])
    return saved["model"], saved["optimizer"]["state"], resumed["model"], launched(generated)


@each_strategy
@pytest.mark.compiles
def test_its_own_pretraining_loop(strategy, tmp_path):
    assert_runs_as_under_ddp(lifecycle, strategy, tmp_path)
