"""The DeepSpeed engine: ZeRO stages, offload, optimizer steps, and patches of DeepSpeed."""
