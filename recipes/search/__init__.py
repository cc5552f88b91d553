"""Search recipes."""
