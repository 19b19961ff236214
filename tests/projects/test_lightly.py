"""Self-supervised learning, on `pytorch_lightning`. The package supplies the parts, and its user writes the step."""

import copy

import pytest
import torch
from lightly import loss
from lightly.models import ResNetGenerator, modules, utils
from lightly.utils.benchmarking import BenchmarkModule
from lightly.utils.lars import LARS
from torch import nn
from torch.utils.data import DataLoader

from tests.projects.harness import assert_runs_as_under_ddp, each_strategy, lifecycle

pytestmark = [pytest.mark.ranks(2)]
FEATURES = 64


class Encoder(BenchmarkModule):
    """Its base class runs the backbone in a hook, for a bank of nearest neighbours."""

    def __init__(self):
        self.images = [(torch.rand(3, 16, 16), number % 3, "") for number in range(16)]
        super().__init__(DataLoader(self.images, 8), num_classes=3, knn_k=1)
        layers = list(ResNetGenerator("resnet-9", width=FEATURES / 512).children())[:-1]
        self.backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def predict_step(self, batch, batch_idx):
        return self.backbone(batch[0])

    def with_loaders(self):
        return self, DataLoader(self.images, 4), DataLoader(self.images[:8], 4)


class Dino(Encoder):
    """A teacher, a weight-normalised head whose gradients are cancelled, and a loss with its own all-reduce."""

    def __init__(self):
        super().__init__()
        self.head = modules.DINOProjectionHead(FEATURES, 32, 16, 48, freeze_last_layer=1)
        self.teacher_backbone = copy.deepcopy(self.backbone).requires_grad_(False)
        self.teacher_head = modules.DINOProjectionHead(FEATURES, 32, 16, 48).requires_grad_(False)
        self.criterion = loss.DINOLoss(48, warmup_teacher_temp_epochs=2)

    def training_step(self, batch, batch_idx):
        utils.update_momentum(self.backbone, self.teacher_backbone, 0.7)
        utils.update_momentum(self.head, self.teacher_head, 0.7)
        views = [batch[0], batch[0].flip(-1)]
        targets = [self.teacher_head(self.teacher_backbone(view)) for view in views]
        return self.criterion(targets, [self.head(self.backbone(view)) for view in views], epoch=self.current_epoch)

    def on_after_backward(self):
        self.head.cancel_last_layer_gradients(self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Swav(Encoder):
    """Prototypes that are normalised in place inside the step, and LARS, which is not element-wise."""

    def __init__(self):
        super().__init__()
        self.head = modules.SwaVProjectionHead(FEATURES, 32, 16)
        self.prototypes = modules.SwaVPrototypes(16, 24, n_steps_frozen_prototypes=1)
        self.criterion = loss.SwaVLoss(sinkhorn_gather_distributed=True)

    def training_step(self, batch, batch_idx):
        self.prototypes.normalize()
        features = [nn.functional.normalize(self.head(self.backbone(view))) for view in (batch[0], batch[0].flip(-1))]
        return self.criterion([self.prototypes(each, self.global_step) for each in features], [])

    def configure_optimizers(self):
        return LARS(self.parameters(), lr=0.5, momentum=0.9, weight_decay=1e-4)


def dino():
    return Dino().with_loaders()


def swav():
    return Swav().with_loaders()


@each_strategy
@pytest.mark.parametrize("make", [dino, swav])
def test_a_method(make, strategy, tmp_path):
    assert_runs_as_under_ddp(lifecycle, strategy, tmp_path, make)
