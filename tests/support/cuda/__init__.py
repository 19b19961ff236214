"""CUDA and NCCL as a CPU rank can simulate them: their rules, not their kernels. DeepSpeed and dszero run unchanged.

Every tensor lies in host memory, and a mark on its storage says which count as being on the GPU. Collectives run over
gloo, once they have passed what NCCL would demand.
"""

import sys

from torch._dynamo import trace_rules

from tests.support.cuda import api, nccl, placement
from tests.support.cuda.streams import Fault, expecting, gpu, require_no_faults

__all__ = ["Fault", "expecting", "gpu", "install", "require_no_faults"]


def install(rank, count):
    """For the rest of this process, whose default process group exists."""
    gpu.index, gpu.count = rank, count
    trace_rules.get_torch_obj_rule_map()  # Dynamo lists torch's functions once, and would reject their replacements.
    sys.modules["bitsandbytes"] = None  # It would load its CUDA kernels, and peft imports it where it is found.
    api.install()
    placement.install()
    nccl.install()
