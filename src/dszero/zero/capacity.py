"""Queries the memory capacity of a device or the host."""

import sys

import psutil
import torch


def free_bytes(device: torch.device) -> int:
    """Returns the memory available on a device, or on the host within this process's limits."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if "deepspeed" not in sys.modules:
        return psutil.virtual_memory().available
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    return CPU_Accelerator().available_memory()


def total_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
