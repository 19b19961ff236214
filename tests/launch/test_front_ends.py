"""LightningCLI and notebooks."""

import pytest
from lightning.pytorch.cli import LightningCLI

import dszero
from tests.support.processes import finished
from tests.support.training import Net


def from_the_command_line(*arguments):
    return LightningCLI(Net, args=list(arguments), run=False, seed_everything_default=False)


@pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")
def test_lightning_cli_takes_the_name_or_the_class_with_nested_arguments(tmp_path):
    assert from_the_command_line("--trainer.strategy=dszero").trainer.strategy.settings.stage == 2
    nested = ["stage=3", "offload.optimizer=cpu", "checkpoint.format=sharded", "timeout=60"]
    nested += ['deepspeed={"zero_optimization": {"overlap_comm": true}}', "activation_checkpointing=[Linear]"]
    cli = from_the_command_line(
        "--trainer.strategy=dszero.DSZeroStrategy", *(f"--trainer.strategy.{each}" for each in nested)
    )
    expected = dszero.DSZeroStrategy(
        stage=3,
        offload={"optimizer": "cpu"},
        checkpoint={"format": "sharded"},
        timeout=60,
        deepspeed={"zero_optimization": {"overlap_comm": True}},
        activation_checkpointing=["Linear"],
    )
    assert cli.trainer.strategy.settings == expected.settings
    cli.parser.save(cli.config, tmp_path / "config.yaml")
    assert from_the_command_line(f"--config={tmp_path / 'config.yaml'}").trainer.strategy.settings == expected.settings


CLI = """
import dszero
from lightning.pytorch.cli import LightningCLI
from examples.hydra_project.regression import Regressor, Sums
LightningCLI(Regressor, Sums)
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_lightning_cli_trains_on_two_ranks(tmp_path):
    (tmp_path / "cli.py").write_text(CLI)
    options = ["--trainer.strategy=DSZeroStrategy", "--trainer.strategy.stage=3", "--trainer.devices=2"]
    assert "ZeRO stage 3, 2 cpu ranks" in finished("cli.py", "fit", *options, "--trainer.max_epochs=1", cwd=tmp_path)
    assert dszero.read_checkpoint(next(tmp_path.glob("lightning_logs/*/checkpoints/*")))["global_step"] == 8


NOTEBOOK = """
import sys
sys.ps1 = ">>> "  # How Lightning knows a notebook.
import lightning as L, pytest, torch, dszero
from tests.support.training import *

def fitted(strategy, model):
    trainer = L.Trainer(strategy=strategy, devices=2, max_epochs=1, **QUIET)
    trainer.fit(model, *[DataLoader(dataset(24), 4)] * 2)
    model.trainer = trainer
    return model

expected = fitted("ddp_notebook", Net())
assert not torch.equal(expected.embed.weight, Net().embed.weight)
for strategy in ("dszero_notebook", dszero.DSZeroStrategy(stage=3, start_method="fork")):
    assert_close(model := fitted(strategy, Net()), expected)
    assert_close(model.trainer.callback_metrics, expected.trainer.callback_metrics)
assert_close(*(each.trainer.test(each, DataLoader(dataset(8), 4)) for each in (model, expected)))
model.trainer.save_checkpoint("saved.ckpt")
assert_close(Net.load_from_checkpoint("saved.ckpt"), expected)

class Late(Net):
    def configure_model(self):
        self.late = nn.Linear(3, 3)

with pytest.raises(dszero.ConfigError, match="only the ranks have built: late.bias, late.weight"):
    fitted("dszero_notebook", Late())
with pytest.raises(dszero.ConfigError, match="Use strategy='dszero_notebook'"):
    fitted("dszero", Net())
print("All cells ran.")
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_notebook_gets_ddps_weights_back_or_a_clear_error(tmp_path):
    assert "All cells ran." in finished("-c", NOTEBOOK, cwd=tmp_path)
