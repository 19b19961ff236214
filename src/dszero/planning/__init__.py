"""Predicts the memory of a run without allocating any."""
