"""Predicts memory without allocating any, and picks the settings by it."""
