"""Where each weight, gradient and optimizer state lies: `ParamSpec`, `ShardedTensor` and the shard view."""
