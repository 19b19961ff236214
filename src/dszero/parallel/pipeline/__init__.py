"""Pipeline parallelism: splits a module into stages, and runs the user's step on them under 1F1B."""
