"""Released import paths, which configs and pickles may name. The code lives elsewhere."""
