"""The examples run as a user runs them: the first two under Lightning's launcher, the third under torchrun."""

import re
from pathlib import Path

import pytest
import torch

from tests.support.commands import python

EXAMPLES = Path(__file__).parents[1] / "examples"


def before_and_after(output):
    assert "Traceback" not in output and "terminate called" not in output
    return map(float, re.search(r"([\d.]+) before, ([\d.]+) after", output).groups())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gan(tmp_path):
    before, after = before_and_after(python(EXAMPLES / "gan.py", cwd=tmp_path))
    assert before < 0.5 and after == pytest.approx(2, abs=0.5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_lora(tmp_path):
    before, after = before_and_after(python(EXAMPLES / "lora.py", cwd=tmp_path))
    assert after < before - 0.3
    assert all("lora_" in name for name in torch.load(tmp_path / "checkpoints/adapter.ckpt")["state_dict"])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gradient_callback(tmp_path):
    ranks = torch.cuda.device_count() or 2
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    output = python(*launcher, *rendezvous, EXAMPLES / "gradient_callback.py", cwd=tmp_path)
    before, after = before_and_after(output)
    assert after < before / 2 and "Tamed 4 spikes" in output
