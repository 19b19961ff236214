"""The Hydra config tree and its schemas. It is a separate package, so Hydra can read it without importing torch."""
