"""The presets that are offered to every Hydra application. All of them are under `dszero/`."""
