"""The settings' schema, and their translation into a DeepSpeed config. Pure functions that do not import torch."""
