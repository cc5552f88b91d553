"""Wordle recipes."""
