"""Nim recipes."""
