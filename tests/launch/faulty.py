"""`faulty.py FAULT RANK`: a job on 2 ranks, of which one goes wrong."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import lightning as L
from torch.distributed import distributed_c10d as c10d
from torch.utils.data import DataLoader

import dszero
from tests.support.training import QUIET, Net, dataset

fault, culprit, workers = sys.argv[1].removesuffix("-with-workers"), int(sys.argv[2]), "workers" in sys.argv[1]
is_culprit = int(os.environ.get("LOCAL_RANK", 0)) == culprit


def go_wrong():
    Path("began").touch()
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "frozen":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "sigterm":
        pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
        subprocess.run(
            ["sh", "-c", 'kill "$@"; sleep 1', "sh", *map(str, pids)], check=True
        )  # From outside, as torchrun's.
    elif fault == "stuck":
        time.sleep(1000)
    else:
        raise ValueError("the planted fault")


class Faulty(Net):
    def training_step(self, batch, batch_idx):
        if batch_idx == 2 and is_culprit and not fault.startswith(("after", "parts")):
            go_wrong()
        if batch_idx == 2 and not is_culprit and fault == "unheard":  # As under NCCL, which tells of no lost rank.
            time.sleep(1000)
        return self.loss(batch)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2 and is_culprit and fault == "parts":
            Path("began").touch()
            self.embed(batch[0])

    def on_test_batch_start(self, *_):
        if is_culprit:
            os.kill(os.getpid(), signal.SIGTERM)


if fault == "before" and is_culprit:
    go_wrong()
# On a busy machine, the other rank's imports alone can outlast the short timeout below.
meet = c10d.rendezvous
c10d.rendezvous = lambda *args, timeout: meet(*args, timeout=timedelta(minutes=2))
strategy = dszero.DSZeroStrategy(stage=3, timeout=15 if fault in ("stuck", "frozen") else None)
saver = L.pytorch.callbacks.ModelCheckpoint(".", save_on_exception=fault == "saving")
flags = {**QUIET, "enable_checkpointing": True, "callbacks": [saver]}
trainer = L.Trainer(strategy=strategy, devices=2, max_epochs=1, **flags)
# The text fills a worker's pipe, on which it then blocks.
data = DataLoader([(*row, "x" * 50_000) for row in dataset(48)], 4, num_workers=int(workers))
(trainer.test if fault == "sigterm-in-test" else trainer.fit)(Faulty(), data)
if fault == "after-a-caught-error":
    with suppress(FileNotFoundError):
        trainer.test(Faulty(), data, ckpt_path="absent.ckpt")
if fault.startswith("after") and is_culprit:
    time.sleep(2)
    go_wrong()
