"""A user's script, in terms of `pytorch_lightning` and `lightning_fabric` or of `lightning`.

Its arguments are the front end, the package, the strategy and a file for the result.
"""

import importlib
import os
import sys

if os.environ.get("WITHOUT_LIGHTNING"):
    sys.modules["lightning"] = None  # Its import now fails as if it were not installed.

import torch
from torch import nn
from torch.utils.data import DataLoader

import dszero

front_end, package, strategy, output = sys.argv[1:]
lightning = importlib.import_module(package)
RANKS = {"strategy": strategy, "devices": 2, "accelerator": "cpu"}
ROWS = torch.randn(16, 400, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(400, 300), nn.Tanh(), nn.Linear(300, 400))


class Module(getattr(lightning, "LightningModule", nn.Module)):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := (self.network(batch) - batch).square().mean(), sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)


def with_a_trainer():
    callbacks = [dszero.callbacks.GradientMonitor(1)]
    trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, logger=False, enable_progress_bar=False, **RANKS)
    trainer.fit(module := Module(), DataLoader(ROWS, 4))
    if trainer.is_global_zero:
        saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
        metrics = [trainer.callback_metrics[name] for name in ("loss", "grad_norm/total")]
        torch.save([module.state_dict(), saved, metrics], output)


def loop(fabric):
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.5, momentum=0.9))
    for batch in fabric.setup_dataloaders(DataLoader(ROWS, 4)):
        optimizer.zero_grad()
        fabric.backward((model(batch) - batch).square().mean())
        optimizer.step()
    fabric.save(output, {"model": model})


if __name__ == "__main__":
    with_a_trainer() if front_end == "trainer" else lightning.Fabric(**RANKS).launch(loop)
