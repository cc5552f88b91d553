"""Recipes for environments of the verifiers package."""
