"""Recipes for GAIA2."""
