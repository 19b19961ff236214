"""Saves and loads checkpoints. In memory, a checkpoint is Lightning's dict, in which any tensor may be sharded."""
