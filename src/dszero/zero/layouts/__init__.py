"""One small class for each way in which DeepSpeed stores a model. Nothing above them knows the stage."""

from dszero.zero.layouts.base import Layout
from dszero.zero.layouts.pipeline import PipelineLayout
from dszero.zero.layouts.stage0 import Stage0Layout
from dszero.zero.layouts.stage3 import Stage3Layout
from dszero.zero.layouts.stage12 import Stage12Layout

__all__ = ["LAYOUT_OF_STAGE", "Layout", "PipelineLayout", "Stage3Layout", "Stage12Layout"]

LAYOUT_OF_STAGE: dict[int, type[Layout]] = {0: Stage0Layout, 1: Stage12Layout, 2: Stage12Layout, 3: Stage3Layout}
