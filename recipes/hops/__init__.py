"""Hops recipes."""
