"""A callback of your own that works on the shards: `python examples/gradient_callback.py`."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dszero import tensors


class TameSpikes(L.Callback):
    """Scales a gradient down when its norm is far above the running mean."""

    needs_whole_gradients = False  # Otherwise dszero would gather every gradient for the hook below.

    def __init__(self, tolerance: float = 3.0) -> None:
        self.tolerance, self.mean, self.tamed = tolerance, 0.0, 0

    def on_before_optimizer_step(self, trainer: L.Trainer, module: L.LightningModule, optimizer: object) -> None:
        norm = tensors.norm(module, "grad").item()
        limit = self.tolerance * (self.mean or norm)
        if norm > limit:
            tensors.update_grads(module, lambda grad: grad * (limit / norm), local=True)
            self.tamed += 1
        self.mean = 0.9 * (self.mean or norm) + 0.1 * min(norm, limit)


class Regression(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.02)


if __name__ == "__main__":
    L.seed_everything(0)
    inputs = torch.randn(4000, 16)
    clean = inputs.mean(dim=1, keepdim=True)
    labels = clean.clone()
    labels[::1000] = 1e5  # Four corrupt labels, of which any one would ruin plain SGD.

    model, callback = Regression(), TameSpikes()
    before = nn.functional.mse_loss(model.net(inputs), clean)
    devices = torch.cuda.device_count() or 2
    trainer = L.Trainer(strategy="dszero_stage_3", devices=devices, max_epochs=1, callbacks=[callback], barebones=True)
    trainer.fit(model, DataLoader(TensorDataset(inputs, labels), batch_size=20))
    after = nn.functional.mse_loss(model.net(inputs), clean)
    trainer.print(f"Tamed {callback.tamed} spikes. Error: {before:.3f} before, {after:.3f} after")
