"""What the fork server imports once, so that a new rank starts in a fraction of a second."""

import gc
import importlib

import torch
import torch._dynamo

from dszero.zero.runtime import import_deepspeed

if not torch.cuda.device_count():  # On a GPU these may start CUDA, which does not survive a fork.
    import_deepspeed(torch.device("cpu"))
    for family in ("gpt2", "llama", "mixtral"):
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")
gc.freeze()
