"""The Hydra tree of `dszero train`."""
