"""`torch.compile` and DeepCompile: the compiled submodules, graph passes, and a runtime that needs no CUDA."""
