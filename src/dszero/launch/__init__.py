"""Launches the ranks' processes and shuts them down together."""
