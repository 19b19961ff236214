"""A GAN with two optimizers learns a ring of points: `python examples/gan.py`."""

import math

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import dszero

RADIUS = 2.0


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.LeakyReLU(), nn.Linear(64, 64), nn.LeakyReLU(), nn.Linear(64, outputs)
    )


class GAN(L.LightningModule):
    """Nothing in this class knows of dszero."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = mlp(8, 2), mlp(2, 1)

    def forward(self, count: int) -> torch.Tensor:
        return self.generator(torch.randn(count, 8, device=self.device))

    def training_step(self, real: torch.Tensor) -> None:
        generator_optimizer, critic_optimizer = self.optimizers()
        with self.toggled_optimizer(critic_optimizer):
            loss = F.softplus(self.critic(self(len(real)))) + F.softplus(-self.critic(real))
            self.step(critic_optimizer, loss.mean())
        with self.toggled_optimizer(generator_optimizer):
            self.step(generator_optimizer, F.softplus(-self.critic(self(len(real)))).mean())

    def step(self, optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        self.clip_gradients(optimizer, 1.0, "norm")
        optimizer.step()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        rates = {self.generator: 5e-4, self.critic: 3e-3}
        return [torch.optim.Adam(side.parameters(), rate, betas=(0.0, 0.9)) for side, rate in rates.items()]


if __name__ == "__main__":
    L.seed_everything(0)
    angles = 2 * math.pi * torch.rand(20_000)
    ring = RADIUS * torch.stack([angles.cos(), angles.sin()], dim=1)
    model = GAN()
    before = model(1000).norm(dim=1).mean()
    devices = torch.cuda.device_count() or 2
    trainer = L.Trainer(
        strategy=dszero.DSZeroStrategy(stage=2), devices=devices, max_steps=500, max_epochs=9, barebones=True
    )
    trainer.fit(model, DataLoader(ring, batch_size=64))
    trainer.print(
        f"Mean radius: {before:.2f} before, {model(1000).norm(dim=1).mean():.2f} after; the data's is {RADIUS}"
    )
