"""One small class for each way in which DeepSpeed stores a model. Nothing above them knows the stage."""

from dszero.config.settings import Settings
from dszero.engine.layouts.base import Layout
from dszero.engine.layouts.flat import Flat
from dszero.engine.layouts.partitioned import Partitioned
from dszero.engine.layouts.replicated import Replicated
from dszero.engine.layouts.staged import Staged

LAYOUT_OF_STAGE: dict[int, type[Layout]] = {0: Replicated, 1: Flat, 2: Flat, 3: Partitioned}


def layout_for(settings: Settings) -> type[Layout]:
    """A layout that shards the same kinds of state as these settings do."""
    if settings.is_pipelined:
        return Staged
    return Partitioned if settings.parallel.tensor > 1 else LAYOUT_OF_STAGE[settings.stage]
