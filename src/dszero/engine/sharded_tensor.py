"""A released import path of `ShardedTensor`."""

from dszero.state.sharded_tensor import ShardedTensor

__all__ = ["ShardedTensor"]
