"""A run's numbers: statistics, warnings, the terminal, TensorBoard and trackers."""
