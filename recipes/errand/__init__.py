"""Errand recipes."""
