"""Tensor parallelism: the ranks that share a batch each hold a shard of the large linear layers."""
