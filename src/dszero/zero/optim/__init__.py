"""The ways to step the user's optimizer on sharded state."""
