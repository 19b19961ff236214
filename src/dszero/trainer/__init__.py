"""Lightning's hooks, wired to the engine and the checkpoints."""
