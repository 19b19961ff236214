"""Owns a module, its optimizers and one engine. It knows no Trainer."""
