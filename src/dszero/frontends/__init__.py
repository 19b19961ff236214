"""Connects a training loop's hooks to the `Runner`."""
