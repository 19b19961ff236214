"""Tensor parallelism: the ranks that share a batch each have a piece of the large linear layers."""
