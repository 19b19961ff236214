"""The DeepSpeed engine, and the shard view of it. No other package imports DeepSpeed."""
