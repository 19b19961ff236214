"""Ulysses sequence parallelism: the ranks that share a batch each run a part of its tokens."""
