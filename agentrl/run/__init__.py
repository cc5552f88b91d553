"""Whole runs: training, SFT, evaluation, and what they leave on disk."""
