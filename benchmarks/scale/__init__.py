"""Counts on the real code for the large recipes, which any machine can take."""
