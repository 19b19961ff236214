"""Supports `torch.compile` and DeepCompile: compiled submodules, graph passes, and a runtime that needs no CUDA."""
