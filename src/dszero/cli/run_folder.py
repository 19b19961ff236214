"""Names the run folder of `dszero train`. All ranks must get the same name, also after a restart."""

import functools
import os
import sys
import zlib
from datetime import datetime

from dszero.launch.torchrun import agents_store
from dszero.namespaces import fabric


@functools.cache
def run_name() -> str:
    variables = os.environ
    now = datetime.now().strftime("%Y-%m-%d/%H-%M-%S")
    # A job may run several commands.
    if fabric.plugins.environments.SLURMEnvironment.detect() and "SLURM_JOB_ID" in variables:
        return f"slurm-{variables['SLURM_JOB_ID']}/{zlib.crc32(repr(sys.argv[1:]).encode()):08x}"
    if not fabric.plugins.environments.TorchElasticEnvironment.detect():
        return now
    if (store := agents_store()) is None:
        return f"torchrun/{variables['TORCHELASTIC_RUN_ID']}"
    # torchrun's own store outlives the ranks. The first rank to get here names the run.
    return store.compare_set("dszero/run", "", now).decode()
