"""Tracks how weights, gradients and optimizer state are sharded: `ParamSpec`, `ShardedTensor` and `ShardView`."""
