"""Keeps optimizer state or weights on the host or on disk."""
