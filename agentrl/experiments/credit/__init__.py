"""Comparing estimators on saved episodes, with each other and with Monte Carlo advantages."""
