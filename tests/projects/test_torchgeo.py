"""Earth observation. MoCo and BYOL keep a teacher, which each updates in its own way inside the step."""

import pytest
import torch
from torch.utils.data import DataLoader
from torchgeo.trainers import BYOLTask, MoCoTask, SemanticSegmentationTask

from tests.projects.harness import assert_runs_as_under_ddp, each_strategy, lifecycle

pytestmark = [pytest.mark.ranks(2)]
BACKBONE = "test_resnet"
"""The smallest of timm's."""


def with_loaders(module):
    tiles = [{"image": torch.rand(3, 32, 32), "mask": torch.randint(3, (32, 32))} for _ in range(16)]
    return module, DataLoader(tiles, 4), DataLoader(tiles[:8], 4)


def segmentation():
    return with_loaders(SemanticSegmentationTask("unet", f"tu-{BACKBONE}", num_classes=3))


def moco():
    options = {"version": 2, "layers": 2, "hidden_dim": 64, "output_dim": 16, "memory_bank_size": 32}
    return with_loaders(MoCoTask(BACKBONE, lr=0.01, size=32, moco_momentum=0.7, **options))


def byol():
    return with_loaders(BYOLTask(BACKBONE))


@each_strategy
@pytest.mark.parametrize("make", [segmentation, moco, byol])
def test_a_task(make, strategy, tmp_path):
    # In fp32, BYOL's batch norms over 4 rows amplify a rounding error to 3e-5 within these steps, on some CPUs.
    flags = {"precision": "64-true"} if make is byol else {}
    assert_runs_as_under_ddp(lifecycle, strategy, tmp_path, make, **flags)
