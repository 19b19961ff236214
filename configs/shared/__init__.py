"""The presets that every Hydra application is offered. All of them lie under `dszero/`."""
