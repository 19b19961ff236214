"""Checkpoints to and from storage. In memory, a checkpoint is Lightning's dict, in which any tensor may be sharded."""
