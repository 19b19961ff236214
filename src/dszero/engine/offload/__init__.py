"""State that lies on the host or on disk."""
