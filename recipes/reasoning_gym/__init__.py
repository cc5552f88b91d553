"""Reasoning Gym recipes."""
