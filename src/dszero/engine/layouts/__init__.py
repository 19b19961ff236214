"""One small class for each way in which DeepSpeed stores a model. Nothing above them knows the stage."""

from dszero.engine.layouts.base import Layout
from dszero.engine.layouts.flat import Flat
from dszero.engine.layouts.partitioned import Partitioned
from dszero.engine.layouts.replicated import Replicated
from dszero.engine.layouts.staged import Staged

__all__ = ["LAYOUT_OF_STAGE", "Flat", "Layout", "Partitioned", "Staged"]

LAYOUT_OF_STAGE: dict[int, type[Layout]] = {0: Replicated, 1: Flat, 2: Flat, 3: Partitioned}
