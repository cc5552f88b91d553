"""Deadlines for users' code that runs in our own process."""
