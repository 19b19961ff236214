"""Ulysses sequence parallelism: the ranks that share a batch each process a shard of the sequence."""
