"""Cuts a module into stages, and runs its own step on them under DeepSpeed's schedule."""
