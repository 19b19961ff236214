"""Manages a module, its optimizers and one DeepSpeed engine, independently of Lightning's Trainer."""
