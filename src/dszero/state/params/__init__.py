"""Manages sharded parameters: their storage, their all-gather, and the guard that intercepts ops on them."""
