"""A Hydra application whose ranks write down what they were given."""

import gc
import json
import os
from pathlib import Path

import hydra
import lightning as L
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from torch.utils.data import DataLoader

from tests.support.training import QUIET, Net, dataset

CONFIG = {"note": "", "fails": -1, "number": "${hydra:job.num}", "trainer": {"devices": 2}}
ConfigStore.instance().store("swept", CONFIG)


class Failing(Net):
    def training_step(self, batch, batch_idx):
        assert self.global_rank != self.fails, "the planted fault"
        return self.loss(batch)


@hydra.main(config_name=None, version_base="1.3")
def main(config):
    leftovers = sum(type(each) is Failing for each in gc.get_objects())
    trainer = hydra.utils.instantiate(config.trainer, _target_=L.Trainer, max_steps=2, **QUIET)
    model, folder = Failing(), Path(HydraConfig.get().runtime.output_dir)
    model.fails = config.fails
    trainer.fit(model, DataLoader(dataset(16), 4))
    if config.fails == 9 and trainer.is_global_zero:
        return
    trainer.test(model, DataLoader(dataset(16), 4), verbose=False)
    facts = {"note": config.note, "number": config.number, "port": os.environ["MASTER_PORT"], "pid": os.getpid()}
    facts |= {"ranks": trainer.world_size, "leftovers": leftovers, "cwd": str(Path.cwd())}
    (folder / f"rank{trainer.global_rank}.json").write_text(json.dumps(facts))


main()
