"""`faulty.py FAULT RANK`: a job on 2 ranks, of which one goes wrong."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

import dszero
from tests.support.training import QUIET, Net, dataset

fault, culprit = sys.argv[1], int(sys.argv[2])
is_culprit = int(os.environ.get("LOCAL_RANK", 0)) == culprit


def go_wrong():
    Path("began").touch()
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "frozen":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "sigterm":
        os.kill(os.getpid(), signal.SIGTERM)
    elif fault == "stuck":
        time.sleep(1000)
    else:
        raise ValueError("the planted fault")


class Faulty(Net):
    def training_step(self, batch, batch_idx):
        if batch_idx == 2 and is_culprit and fault == "parts":
            Path("began").touch()
            self.back(torch.ones(53))
        elif batch_idx == 2 and is_culprit and fault != "after":
            go_wrong()
        if batch_idx == 2 and not is_culprit and fault == "unheard":  # As under NCCL, which tells of no lost rank.
            time.sleep(1000)
        return self.loss(batch)

    def on_test_batch_start(self, *_):
        if is_culprit:
            os.kill(os.getpid(), signal.SIGTERM)


if fault == "before" and is_culprit:
    go_wrong()
strategy = dszero.DSZeroStrategy(stage=3, timeout=15 if fault in ("stuck", "frozen") else None)
saver = L.pytorch.callbacks.ModelCheckpoint(".", save_on_exception=fault == "saving")
flags = {**QUIET, "enable_checkpointing": True, "callbacks": [saver]}
trainer = L.Trainer(strategy=strategy, devices=2, max_epochs=1, **flags)
(trainer.test if fault == "sigterm-in-test" else trainer.fit)(Faulty(), DataLoader(dataset(48), 4))
if fault == "after" and is_culprit:
    time.sleep(2)
    go_wrong()
