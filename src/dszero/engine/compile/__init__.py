"""Compiled training: the compiled units, our graph passes, and a runtime for them that needs no CUDA."""
