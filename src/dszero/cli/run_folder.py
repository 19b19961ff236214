"""Names the run folder of `dszero train`. All ranks must get the same name, also after a restart."""

import functools
import os
import sys
import zlib
from datetime import datetime

from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from dszero.launch.torchrun import agents_store


@functools.cache
def run_name() -> str:
    variables = os.environ
    now = datetime.now().strftime("%Y-%m-%d/%H-%M-%S")
    if SLURMEnvironment.detect() and "SLURM_JOB_ID" in variables:  # A job may run several commands.
        return f"slurm-{variables['SLURM_JOB_ID']}/{zlib.crc32(repr(sys.argv[1:]).encode()):08x}"
    if not TorchElasticEnvironment.detect():
        return now
    if (store := agents_store()) is None:
        return f"torchrun/{variables['TORCHELASTIC_RUN_ID']}"
    # torchrun's own store outlives the ranks. The first rank to get here names the run.
    return store.compare_set("dszero/run", "", now).decode()
