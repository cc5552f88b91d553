"""Programming recipes."""
