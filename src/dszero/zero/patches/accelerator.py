"""The accelerator for CPU ranks. Importing this module imports DeepSpeed."""

from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator


class HostAccelerator(CPU_Accelerator):
    """DeepSpeed refuses fp16 on a CPU without a fast path for it, and counts devices in a subprocess per bucket."""

    def is_fp16_supported(self) -> bool:
        return True

    def device_count(self) -> int:
        return 1
