"""Trains a model under DDP and under dszero, and compares the two."""
