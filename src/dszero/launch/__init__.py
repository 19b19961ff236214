"""Starts the ranks, and ends them together."""
