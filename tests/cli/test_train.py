"""`dszero train`."""

import csv
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

from dszero.recipes import GPT, TextData
from tests.support.commands import dszero_here, python, run

ROOT = Path(__file__).parents[2]
OWN_CLASSES = """
import lightning as L, torch

class Model(L.LightningModule):
    def __init__(self, size):
        super().__init__()
        self.layer = torch.nn.Linear(size, 1)
    def training_step(self, batch):
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Data(L.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(8, 5), 2)
"""


def losses(output):
    return map(float, re.search(r"Validation loss: ([\d.]+) before, ([\d.]+) after", output).groups())


def named(kind, output):
    return Path(re.search(rf"^{kind}: +(.+)$", output, re.MULTILINE)[1])


@pytest.mark.slow
def test_the_default_run_with_every_callback(tmp_path):
    callbacks = "callbacks=[gradient_monitor,overflow_monitor,memory_monitor,sharded_ema,learning_rate_monitor]"
    overrides = [
        "trainer.max_steps=20",
        "callbacks.sharded_ema.decay=0.5",
        "strategy=dszero_stage_3",
        "sample.tokens=9",
    ]
    config = "strategy.deepspeed.zero_optimization.reduce_bucket_size=1e5"
    output = python("-m", "dszero", "train", callbacks, *overrides, config, cwd=tmp_path)
    before, after = losses(output)
    assert after < before - 1
    assert "ZeRO stage 3" in output and "Sample:\nThe " in output and "20/20" in output
    assert not re.search(r"\[INFO\]|\[WARNING\]|Warning|Traceback|deepspeed/", output), output

    checkpoint, metrics = named("Checkpoint", output), named("Metrics", output)
    assert list(tmp_path.glob("outputs/*/*")) == [metrics.parent] == [checkpoint.parents[1]]
    assert torch.load(checkpoint)["global_step"] == 20
    assert GPT.load_from_checkpoint(checkpoint).sample("a", 3).startswith("a")
    with metrics.open() as file:
        columns = set(next(csv.reader(file)))
    assert {"val_loss", "grad_norm/total", "skipped_steps", "memory/step/host_peak", "lr-AdamW/pg1"} <= columns


@pytest.mark.slow
def test_classes_of_the_users_own(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_CLASSES)
    overrides = ["model._target_=mine.Model", "model.size=5", "data._target_=mine.Data", "trainer.max_steps=3"]
    output = python("-m", "dszero", "train", *overrides, "trainer.devices=1", cwd=tmp_path)
    assert torch.load(named("Checkpoint", output))["state_dict"].keys() == {"layer.weight", "layer.bias"}


@pytest.mark.slow
def test_an_error_on_all_ranks_is_shown_once_without_a_traceback(tmp_path):
    overrides = [
        "strategy.deepspeed.gradient_clipping=1.0",
        "trainer.gradient_clip_val=0.01",
        "trainer.limit_val_batches=0",
    ]
    output = python("-m", "dszero", "train", *overrides, cwd=tmp_path, succeeds=False)
    assert output.count("deepspeed.gradient_clipping: 1.0 conflicts") == 1 and "Traceback" not in output


def test_all_problems_of_a_command_come_in_one_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    overrides = {
        "strategy.stge=3": "stge: unknown setting. Did you mean stage?",
        "strategy.checkpoint.format=zip": "checkpoint.format: 'zip' is not valid",
        "trainer.max_step=3": "Did you mean trainer.max_steps?",
        "data.path=absent.txt": "data.path=absent.txt: cannot read the file",
        "model._target_=absent.Model": "model._target_=absent.Model: cannot import it",
        "callbacks.sharded_ema.decay=2": "ShardedEMA.decay: 2 is not valid",
    }
    with pytest.raises(SystemExit) as raised:
        dszero_here("train", "callbacks=sharded_ema", *overrides)
    assert raised.value.code.startswith("dszero.ConfigError: 6 problems")
    assert [phrase for phrase in overrides.values() if phrase not in raised.value.code] == []


def test_a_text_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    text, batches = "Grüße, ${not.a.key} {x}\n" * 20, []
    for raw in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")):
        (tmp_path / "notes.txt").write_bytes(raw)
        data = TextData(tmp_path / "notes.txt")
        data.setup("fit")
        batches.append(next(iter(data.val_dataloader())).tolist())
    assert batches[0] == batches[1] == [list(text.encode()[-52:])]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.exhaustive
def test_a_wheel_fine_tunes_a_real_model_outside_the_checkout(tmp_path):
    python("-m", "build", "--outdir", tmp_path / "dist", ROOT, cwd=tmp_path, seconds=300)
    (wheel,) = tmp_path.glob("dist/*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel, cwd=tmp_path)
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}, "seconds": 800}
    found = python("-c", "import dszero, dszero_configs; print(dszero.__file__, dszero_configs.__file__)", **options)
    assert found.count(str(tmp_path / "site")) == 2

    (tmp_path / "notes.txt").write_text(topics["types"], encoding="utf-8")
    command, devices = tmp_path / "site/bin/dszero", min(torch.cuda.device_count(), 2) or 2
    overrides = "model=hf model.name=distilbert/distilgpt2 data.path=notes.txt strategy.stage=3 trainer.max_steps=20"
    output = run(command, "train", *overrides.split(), f"trainer.devices={devices}", **options)
    before, after = losses(output)
    assert after < before

    piped = overrides.replace("strategy.stage=3", "strategy.pipeline.stages=2").split()
    if devices == 2:
        before, after = losses(run(command, "train", *piped, "trainer.devices=2", **options))
        assert after < before

    from transformers import AutoModelForCausalLM

    run(command, "checkpoint", "export", named("Checkpoint", output), "tuned", **options)
    saved = torch.load(named("Checkpoint", output), mmap=True)["state_dict"]
    for name, weight in AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").state_dict().items():
        assert torch.equal(weight, saved[f"model.{name}"].cpu())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_muon_trains_with_its_state_sharded(tmp_path):
    overrides = ["optimizer=muon", "optimizer.momentum=0.9", "strategy.stage=3", "trainer.max_steps=20"]
    output = python("-m", "dszero", "train", *overrides, cwd=tmp_path)
    before, after = losses(output)
    assert after < before - 1 and "MuonWithAdamW is sharded by tensor" in output
    (state,) = torch.load(named("Checkpoint", output))["optimizer_states"]
    hidden = state["param_groups"][0]
    assert hidden["momentum"] == 0.9
    assert [state["param_names"][number].split(".")[0] for number in hidden["params"]] == ["blocks"] * 8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer=muon optimizer.momentun=0.9", "Did you mean optimizer.momentum"),
        ("optimizer.lr=0.1", "Use model.lr"),
        ("optimizer._target_=torch.nn.Identity", "Identity is no torch.optim.Optimizer"),
        ("optimizer=muon model._target_=tests.support.training.Net", "Net builds its own"),
    ],
)
def test_an_optimizer_override_takes_effect_or_is_refused(overrides, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match=message):
        dszero_here("train", *overrides.split())
