"""Starts the ranks, and sees that they end together."""
