"""Comparing runs and estimators: sweeps, ground truth and reports."""
