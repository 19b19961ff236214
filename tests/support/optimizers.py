"""A model for any optimizer, and the optimizers of other libraries."""

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dszero
from dszero.state.optim.whole import plain_parts, state_tensors
from tests.support.training import WORDS

SMALL_BUCKETS = {
    "deepspeed": {"zero_optimization": {"reduce_bucket_size": 2048}},
}


class Stack(L.LightningModule):
    """Has enough matrices to balance, some of them large enough for 8-bit state. `build` gets the module."""

    def __init__(self, build, depth=2, width=64):
        super().__init__()
        torch.manual_seed(0)
        self.build = build
        self.embed = nn.Embedding(37, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width + 4), nn.Tanh(), nn.Linear(width + 4, width)) for _ in range(depth)
        )
        self.head = nn.Linear(width, 11)

    def training_step(self, batch):
        return self.loss(batch)

    def loss(self, batch):
        x = self.embed(batch[0] % 37)
        for block in self.blocks:
            x = x + block(x)
        return F.cross_entropy(self.head(x).float(), batch[1] * 11 // WORDS)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def matrices(self):
        return [param for param in self.blocks.parameters() if param.ndim == 2]

    def groups(self):
        hidden = set(self.matrices())
        others = [param for param in self.parameters() if param not in hidden]
        return [{"params": self.matrices(), "use_muon": True}, {"params": others, "use_muon": False}]

    def configure_optimizers(self):
        return self.build(self)

    def _switch(self, mode):
        for optimizer in self.trainer.optimizers:
            if hasattr(type(optimizer), mode):
                getattr(optimizer, mode)()

    def on_train_epoch_start(self):
        self._switch("train")

    def on_validation_start(self):
        self._switch("eval")


def most_held(optimizer):
    """The bytes of state of the fullest rank."""
    sizes = [None] * dist.get_world_size()
    dist.all_gather_object(sizes, held_bytes(optimizer))
    return max(sizes)


def held_bytes(optimizer):
    return sum(part.nbytes for each in state_tensors(optimizer) for part in plain_parts(dszero.tensors.held(each)))
