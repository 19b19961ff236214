"""Steps the user's optimizer on sharded state."""
