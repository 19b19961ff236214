"""The Hydra tree and its schemas. A package of its own, so that Hydra can read it without importing torch."""
