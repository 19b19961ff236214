"""The parallel axes and their process groups, collectives, and failure detection."""
