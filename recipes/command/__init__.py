"""Recipes that train a command-line agent."""
