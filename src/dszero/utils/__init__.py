"""Helpers that know nothing of ranks, sharding or DeepSpeed."""
